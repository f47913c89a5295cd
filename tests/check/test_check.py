import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from benchmarks import memory
from infctx.bptt.sweep import Sweep
from infctx.check import resources
from infctx.check.machine import named_traits
from infctx.cli import main
from infctx.config.load import load_config
from infctx.training import hardware, sizing
from infctx.training.distributed.deepspeed_config import bucket_bytes
from infctx.training.trainer import TrainerClasses, build_trainer, hardware_of
from infctx.training.workload import Sizes
from infctx.weights.metadata import TokenizerMetadata, write_metadata
from tests.project import STRATEGIES, largest_difference
from tests.tokenizer.test_tokenizer import save_tokenizer


@pytest.fixture
def check(project, capsys):
    def call(*overrides):
        capsys.readouterr()
        main(["check", *project.arguments(*overrides)])
        return capsys.readouterr().out

    return call


@pytest.fixture
def failure(capsys):
    def call(command, *arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err.partition("Error: ")[2]

    return call


def table(output):
    return dict(re.findall(r"(?m)^ *([A-Z][\w ]+): +(.*)", output))


def size(text):
    number, unit = re.search(r"([\d.,]+) ([MG])B", text).groups()
    return float(number.replace(",", "")) * {"M": 1e6, "G": 1e9}[unit]


def use_text(project):
    project.use_model("v7", vocab_size=256)
    Path("rows.jsonl").write_text('{"prompt": "Two and two?", "completion": " Four."}\n' * 8 + '{"text": "Held out"}')
    project.config["data"] = {"source": "json", "source_data_dir": "rows.jsonl", "data_path": "built", "test_split": 1}


def test_it_gives_the_plan_of_fit_and_leaves_only_the_data(project, check, capsys):
    use_text(project)
    settings = ["--run_name=first", "--trainer.max_epochs=3"]
    output = check(*settings)
    assert "«Two and two?»⟦ Four.⟨end⟩⟧" in output
    assert "The bytes tokenizer has 256 tokens, and the model 256." in output
    assert not Path("runs").exists()
    assert not Path("run1").exists()
    checked = table(output)
    assert checked["Kernel"].startswith("WKV backend cpp, all fused kernels: ")
    assert checked["Tokens"] == "about 76 a step, 456 in all"  # 8 rows of 19 tokens, three times.

    project.fit(*settings)
    captured = capsys.readouterr()
    assert "is up to date" in captured.err
    planned = table(captured.out.partition("Logs:")[0])
    assert len(planned) > 10
    assert {label: checked[label] for label in planned} == planned
    resumed = check(*settings, "--trainer.max_epochs=5", "--auto-resume-ckpt-dir=auto")
    assert table(resumed)["Steps"] == "10 in all, 2 per epoch, resuming after step 6"


@pytest.mark.parametrize("in_datapack", [False, True])
def test_a_large_source_is_not_built(project, check, monkeypatch, in_datapack):
    use_text(project)
    if in_datapack:
        pack = {"datapack": {"data_path": "mixed", "mixing_mode": "concat"}, "dataset": [project.config["data"]]}
        Path("pack.yml").write_text(yaml.safe_dump(pack))
        project.config["data"] = {"datapack_config_path": "pack.yml"}
    monkeypatch.setattr("infctx.check.run._MOST_BYTES_TO_BUILD", 10)
    output = check()
    assert "Four." in output
    assert "infctx prepare" in output
    assert size(table(output)["Memory"]) > 0
    assert not Path("built").exists()
    main(["prepare", *project.arguments()[:2]])
    assert "Steps" in table(check())
    built = Path("built/infctx_manifest.json").read_bytes()
    Path("rows.jsonl").write_text('{"prompt": "Two and three?", "completion": " Five."}\n' * 9)
    assert re.search("(?s)Five.*infctx prepare", check())
    assert Path("built/infctx_manifest.json").read_bytes() == built


def test_a_resume_is_judged_as_fit_judges_it(project, check, failure):
    project.save_to().fit("--trainer.max_epochs=1")
    resume = ["--auto-resume-ckpt-dir=auto", "--seed_everything=77"]
    assert table(check(*resume, "--trainer.max_epochs=2"))["Seed"] == "3 (from the checkpoint)"
    resume += ["--trainer.max_epochs=1", "--trainer.target_batch_size=12"]
    assert failure(check, *resume) == failure(project.fit, *resume)


def test_rows_that_cannot_be_shown_are_no_failure(project, check):
    use_text(project)
    Path("own").mkdir()
    save_tokenizer(Path("own"))
    project.use_model("v7", vocab_size=300)
    check("--data.tokenizer=./own")
    shutil.rmtree("own")
    assert re.search("(?s)No rows are shown.*No problem", check("--data.skip_datapath_setup=true"))
    Path("rows.jsonl").write_text('{"input_ids": [1, 2, 299]}\n' * 9)
    assert "no rows are shown" in check("--data.streaming=true", "--data.tokenizer=binidx", "--trainer.max_steps=1")


def test_a_streamed_sample_that_is_held_whole_counts_whole(project, check):
    use_text(project)
    settings = ["--data.streaming=true", "--trainer.max_steps=1", "--model.bptt_learning=false"]
    assert "needs MORE memory" in check(*settings)
    short, long = (check(*settings, f"--data.max_token_size={tokens}") for tokens in (50_000, 500_000))
    assert size(long.partition("activations")[2]) == pytest.approx(
        10 * size(short.partition("activations")[2]), rel=0.2
    )


def test_the_tokenizer_that_the_model_records_is_used(project, check, capsys):
    use_text(project)
    Path("own").mkdir()
    save_tokenizer(Path("own"))
    project.use_model("v7", vocab_size=65536)
    write_metadata(TokenizerMetadata("./own"), "model.pth")
    main(["prepare", *project.arguments()[:2]])
    assert "with the tokenizer './own'" in capsys.readouterr().err
    assert "The ./own tokenizer" in check()
    project.fit("--trainer.max_steps=1")
    assert re.search("(?s)records the tokenizer.*is up to date", capsys.readouterr().err)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", pytest.param("zero3_offload", marks=pytest.mark.slow)])
def test_several_nodes_are_checked_from_one_process(project, check, strategy):
    project.config["trainer"] |= {"strategy": STRATEGIES[strategy], "devices": 2, "num_nodes": 2}
    assert table(check())["Batch"] == "4 samples a step = 1 per device x 4 devices"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--model.n_embd=768", "n_embd is 768"),
        ("--model.lr_init=-1", "lr_init is not set"),
        ("--data.tokenizer=world", "and the model only 256"),
        ("--trainer.val_check_interval=50", "an epoch has only 2"),
        ("--trainer.callbacks.init_args.dirpath=model.pth/saved", "Cannot write checkpoints"),
    ],
)
def test_it_refuses_what_fit_would(project, check, failure, override, message):
    use_text(project)
    assert message in failure(check, override)


@pytest.mark.parametrize(
    ("saver", "override", "count"),
    [
        ({"every_n_train_steps": 2, "save_top_k": -1}, "--model.lora_r=0", 3),
        ({"save_top_k": -1, "save_weights_only": True}, "--model.lora_r=0", 5),
        ({"save_top_k": -1, "every_n_epochs": 0}, "--trainer.checkpoint_tiers=[[1, 2], [4, 9]]", 4),
        ({"save_top_k": -1}, "--model.lora_r=64", 5),
    ],
)
@pytest.mark.slow
def test_the_disk_estimate_is_what_a_run_writes(project, check, saver, override, count):
    project.use_model("v6", n_embd=128, vocab_size=500)
    line = table(project.save_to(**saver) and check("--trainer.max_epochs=5", override))["Disk"]
    assert f"up to {count} at a time" in line
    project.fit("--trainer.max_epochs=5", override)
    files = {path.stat().st_ino: path.stat().st_size for path in Path("saved").glob("*.ckpt")}
    assert len(files) == count
    assert size(line) == pytest.approx(max(files.values()), rel=0.1)


PLANNED = ["--trainer.accelerator=gpu", "--trainer.precision=bf16", "--gpu-memory", "24"]


def test_a_machine_and_a_model_that_are_not_there_are_planned_for(project, check, capsys):
    use_text(project)
    project.config["data"] |= {"tokenizer": "world"}
    Path("model.pth").unlink()
    with pytest.raises(SystemExit, match="2"):
        check(*PLANNED, "--size=2.9B")
    output, message = capsys.readouterr()
    planned = table(output)
    assert planned["Model"].startswith("RWKV-7, 32 layers x 2560")
    assert planned["Hardware"] == "1 x cuda, precision bf16-mixed"
    assert size(planned["Memory"]) == pytest.approx(16 * 2.95e9, rel=0.1)
    same, other = re.findall(r"(?m)^  (--.*)", message)
    assert same.endswith("deepspeed_stage_2_offload")
    assert "lora_r=16" in other
    offloaded = table(check(*PLANNED, "--size=2.9B", *same.split()))
    assert size(offloaded["Host memory"]) == pytest.approx(16 * 2.95e9, rel=0.1)
    assert f"in {offloaded['Memory'].partition(' for')[0]} for each device" in message


def test_a_plan_shows_what_auto_would_choose(project, check):
    output = check(*PLANNED, "--gpus=2", "--trainer.strategy=fsdp")
    assert table(output)["Hardware"] == "2 x cuda, fsdp, precision bf16-mixed"
    assert re.search(r"With auto: .*grad_cp=auto\s+gives 1 x 2,048 tokens with grad_cp off", output)


def test_a_remedy_that_muon_rules_out_also_changes_the_optimizer(project, check, capsys):
    with pytest.raises(SystemExit, match="2"):
        check(*PLANNED, "--size=2.9B", "--model.optimizer=muon")
    (flags,) = re.findall(r"(?m)^  (--.*)", capsys.readouterr().err)
    assert re.search(r"--trainer.strategy=deepspeed\w+ --model.optimizer=adamw", flags)


@pytest.mark.parametrize(
    ("flag", "message"), [("--size=3B", "one of 0.1B"), ("--gpus=2", "needs --gpu-memory"), ("--gpu-memory=nan", "nan")]
)
def test_a_wrong_plan_is_refused(project, check, failure, flag, message):
    assert message in failure(check, flag)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["1", "2", "2_offload", "3", "3_offload"])
def test_a_planned_strategy_has_the_real_one_s_settings(project, stage):
    settings = {"strategy": f"deepspeed_stage_{stage}", "accelerator": "cpu", "precision": 32}
    config = load_config({"trainer": settings})
    real, planned = hardware_of(build_trainer(TrainerClasses(config))).strategy, named_traits(config.trainer)
    assert replace(real, deepspeed_config={}) == replace(planned, deepspeed_config={})
    assert len({bucket_bytes(one.deepspeed_config, [10**8] * 9, 2, on_cpu=False) for one in (real, planned)}) == 1
    assert len({"offload_param" in one.deepspeed_config["zero_optimization"] for one in (real, planned)}) == 1


def test_too_little_disk_and_memory_are_both_reported(project, check, failure, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    monkeypatch.setattr(resources, "free_on", lambda *_: 10**8)
    message = failure(check)
    assert "--model.ctx_len=8" in message
    assert "The checkpoints need" in message


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["--model.grad_cp=false"], ["--model.lora_r=16"]], ids=["full", "lora"])
def test_the_memory_estimate_is_within_a_fifth(tmp_path, overrides):
    model = ["--arch=v7", "--n_layer=6", "--n_embd=512", "--vocab_size=4096"]
    settings = [*memory.prepare(tmp_path, 1024, 2, *model), "--trainer.max_steps=2", *overrides]
    estimate = size(table(memory.infctx(tmp_path, "check", *settings).output)["Memory"])
    assert estimate == pytest.approx(1e6 * memory.infctx(tmp_path, "fit", *settings).host, rel=0.2)


def out_of_memory(project, failure, *overrides, error=None):
    def allocate(*_, **__):
        if error:
            raise error
        torch.empty(2**50, dtype=torch.uint8)

    with mock.patch.object(Sweep, "train", allocate):
        return failure(project.fit, *overrides)


def test_the_free_remedies_come_first_and_keep_the_result(project, failure):
    settings = ["--trainer.target_batch_size=-1", "--trainer.microbatch_size=2", "--model.grad_cp=false"]
    settings += ["--data.dataloader_shuffle_training=false", "--model.bptt_learning=false"]
    free, _, costly = out_of_memory(project, failure, *settings).partition("Then:")
    assert "can't allocate memory" in free
    assert re.search(r"(?s)do not change the result.*microbatch_size=1.*ctx_len=8.*grad_cp=true", free)
    assert "lora_r" in costly
    remedies = shlex.split(" ".join(re.findall(r"(?m)^  (--[^,]*)", free)))
    assert largest_difference(project.fit(*settings).update(), project.fit(*settings, *remedies).update()) < 1e-5


@pytest.mark.parametrize("key", ["bptt_learning_range=2", "bptt_truncated_learning=true", "ctx_len_cutoffs=[32]"])
def test_ctx_len_is_no_free_remedy_where_it_changes_the_result(project, failure, key):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    free, _, costly = out_of_memory(project, failure, f"--model.{key}", error=error).partition("Then:")
    assert "2.00 GiB" in free
    assert "ctx_len" not in free
    assert f"With model.{key.partition('=')[0]} set, this CHANGES the result" in costly


def advice_on_a_gpu(strategy, precision="bf16", **settings):
    config = load_config({"trainer": {"strategy": strategy, "accelerator": "cpu", "precision": precision, **settings}})
    with mock.patch.object(hardware, "usable_precision", lambda wanted, device: wanted):
        on_cpu = hardware_of(build_trainer(TrainerClasses(config)))
    on_gpu = replace(on_cpu, device=torch.device("cuda"))
    return sizing.memory_advice(config, on_gpu, Sizes()).partition("Then:")[2]


def test_the_advice_on_a_gpu(project):
    assert re.search(r"(?s)precision=bf16.*lora_r.*deepspeed_stage_2_offload", advice_on_a_gpu("auto", 32))
    assert not re.search("precision|grad_accum_dtype", advice_on_a_gpu("auto"))
    assert re.search(r"(?s)grad_accum_dtype=16-bit.*stage_3_offload", advice_on_a_gpu("deepspeed_stage_2_offload"))
    assert "grad_accum_dtype" not in advice_on_a_gpu("deepspeed_stage_2_offload", grad_accum_dtype="16-bit")


def test_the_buffers_of_stage_2_are_counted(project, check, monkeypatch):
    """Two bf16 buckets, and the head flattened, converted to fp32, cloned and staged for the host."""
    zero = {"stage": 2, "reduce_bucket_size": 2e8, "overlap_comm": True, "offload_optimizer": {"device": "cpu"}}
    head, config = 65536 * 4096, {"zero_optimization": zero, "communication_data_type": "fp32"}
    assert bucket_bytes(config, [head, head, 4096], 2, on_cpu=False) == 2 * 2 * 2e8 + (2 + 4 + 2 + 2) * head
    monkeypatch.setattr("infctx.training.memory.bucket_bytes", lambda *_: 1e8)
    assert size(check("--trainer.strategy=deepspeed_stage_2").partition("buckets")[2]) == pytest.approx(1e8, rel=0.15)


@pytest.mark.parametrize(("strategy", "advice"), [("fsdp", "gathers all"), ("zero2", "reduces the"), ("zero1", None)])
def test_the_plan_tells_of_communication_for_each_segment(project, check, strategy, advice):
    project.config["trainer"] |= {"strategy": STRATEGIES[strategy], "devices": 2}
    line = table(check()).get("Traffic")
    assert f"about 4 segments a step, and {advice}" in line if advice else line is None
    assert "Traffic" not in table(check("--model.ctx_len=64"))


def test_another_error_is_not_taken_for_lack_of_memory(project, failure):
    with pytest.raises(RuntimeError, match="shapes"):
        out_of_memory(project, failure, error=RuntimeError("shapes differ"))


@pytest.mark.slow
def test_a_cpu_run_that_will_not_fit_is_warned_and_trains_the_same(project, capsys, monkeypatch):
    expected = project.fit("--model.dropout=0.1").update()
    monkeypatch.setattr(sizing, "free_on", lambda *_: 1000)
    assert largest_difference(project.fit("--model.dropout=0.1").update(), expected) == 0
    assert "so the system may kill it" in capsys.readouterr().err
