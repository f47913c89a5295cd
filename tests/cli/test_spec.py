"""The configs that users of RWKV-infctx-trainer already have."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from datasets import load_from_disk

from infctx.cli import main
from infctx.ops import devices
from infctx.options.config_file import read_config
from tests.cuda.emulation import emulated_gpu
from tests.models import rwkv_package_logits

HARDWARE = ["--trainer.accelerator=cpu", "--trainer.strategy=auto"]


def uncommented(text, first, last):
    """`text` with the comment marks taken off the lines from the one that holds `first` to the one with `last`."""
    start = text.rindex("\n", 0, text.index(first))
    stop = text.index("\n", text.index(last, start))
    return text[:start] + re.sub(r"\n  # ?", "\n  ", text[start:stop]) + text[stop:]


def test_wandb_with_every_commented_key_of_the_spec(project, assets):
    from wandb.proto.wandb_internal_pb2 import Record

    text = (assets / "spec" / "config-example.yaml").read_text()
    for first, last in (
        ("# logger:", "settings: null"),
        ("# fast_dev_run:", "default_root_dir: null"),
        ("# beta1:", "weight_decay:"),
        ("# grad_cp:", "dim_ffn:"),
        ("# torch_set_float32_matmul_precision:", "'high'"),
    ):
        text = uncommented(text, first, last)
    Path("config.yaml").write_text(text)
    paths = ["--model.load_model=model.pth", "--data.data_path=data", "--trainer.callbacks.init_args.dirpath=saved"]
    arguments = ["fit", "-c", "config.yaml", *HARDWARE, *paths, "--trainer.logger.init_args.name=my run"]
    result = project.script("lightning_trainer.py", *arguments)
    assert result.stderr.count("magic has no effect") == 1
    assert Path("config.yaml").read_text() == text

    (log,) = Path("wandb").glob("offline-run-*/run-*.wandb")
    history, names = {}, set()
    for data in wandb_records(log.read_bytes()):
        record = Record.FromString(data)
        history |= {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        names.add((record.run.project, record.run.display_name))
    assert ("RWKV_training", "my run") in names
    assert history["trainer/learning_rate"] == pytest.approx(6e-4)
    assert history["train/tok"] == 130
    original_names = (
        "train/loss train/data_loss train/learn_loss train/data_ctxlen train/learn_tokens global_step substep batchidx "
        "trainer/global_step global_rank validation/loss validation/data_loss validation/data_ctxlen "
        "perf/kTokens_per_sec.gpu.0 perf/cluster/kTokens_per_sec_step perf/cluster/kTokens_total"
    )
    assert set(original_names.split()) <= history.keys()


def wandb_records(log):
    """A .wandb file is a LevelDB log: after a 7-byte header, blocks of 32 KiB hold the pieces of records."""
    position, record = 7, b""
    while position + 7 <= len(log):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        length, kind = int.from_bytes(log[position + 4 : position + 6], "little"), log[position + 6]
        record += log[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield record
            record = b""


@pytest.mark.slow
def test_real_configs_parse(project, assets, capsys):
    paths = sorted((assets / "configs").glob("*.yaml"))
    assert len(paths) == 31
    for path in paths:
        config = yaml.safe_load(path.read_text())
        with pytest.raises(SystemExit) as stop:
            main(["prepare" if "datapack" in config else "fit", "-c", str(path), "--print_config"])
        output = capsys.readouterr()
        if "multi_column_masking" in config.get("data", {}):
            assert (stop.value.code, "multi_column_train_mask" in output.err) == (2, True)
            continue
        assert stop.value.code == 0, f"{path.name}: {output.err}"
        printed = yaml.safe_load(output.out)
        if "datapack" in config:
            assert len(printed["dataset"]) == len(config["dataset"])
        else:
            assert printed["model"]["lr_init"] == float(config["model"]["lr_init"])


def test_text_in_a_config_stays_text(project, capsys):
    Path("text.yml").write_text(
        "data:\n  custom_text_key: '6e-4'\n  data_path: 2024-01-02\n  source_data_dir: '数据 😀'\n", "utf-8"
    )
    expected = {"custom_text_key": "6e-4", "data_path": "2024-01-02", "source_data_dir": "数据 😀"}
    assert read_config("text.yml")["data"] == expected
    with pytest.raises(SystemExit):
        main(["fit", "-c", "text.yml", "--print_config"])
    Path("printed.yml").write_text(capsys.readouterr().out, "utf-8")
    assert read_config("printed.yml")["data"].items() >= expected.items()


def spec_on_text(assets, base, text):
    """The command, with only paths, hardware and the tokenizer overridden."""
    return [
        *["fit", "-c", str(assets / "spec" / "config-example.yaml"), *HARDWARE, f"--model.load_model={base}"],
        *["--trainer.callbacks.init_args.dirpath=saved", "--data.data_path=built", "--data.tokenizer=bytes"],
        *["--data.source=text", f"--data.source_data_dir={text}"],
    ]


def held_out_loss(path):
    rows = [row[:512] for row in load_from_disk("built")["test"]["input_ids"]]
    logits = torch.cat(rwkv_package_logits(path, [row[:-1] for row in rows]))
    return F.cross_entropy(logits, torch.tensor([token for row in rows for token in row[1:]]))


@pytest.mark.slow
def test_the_spec_fine_tunes_a_model_for_the_rwkv_package(project, assets):
    base = assets / "models" / "v5.2.pth"
    result = project.script(
        "lightning_trainer.py",
        *spec_on_text(assets, base, assets / "data" / "tinyshakespeare.txt"),
        *["--trainer.target_batch_size=4", "--trainer.max_steps=12", "--model.ctx_len=512"],
    )
    assert "WKV backend cpp" in result.stdout
    project.script("export_checkpoint.py", "saved/last.ckpt")
    assert held_out_loss("saved/rwkv_model.pth") < held_out_loss(base) - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["cpp", "cuda_chunked"])
def test_the_spec_fine_tunes_rwkv7_in_fused_bf16(project, assets, monkeypatch, capsys, kernel):
    base = assets / "models" / "v7.pth"
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    sizes = [
        "--trainer.target_batch_size=2",
        "--trainer.max_steps=8",
        "--model.ctx_len=32",
        "--data.text_rechunk_size=65",
    ]
    Path("text.txt").write_bytes((assets / "data" / "tinyshakespeare.txt").read_bytes()[:26_000])
    with emulated_gpu() if kernel != "cpp" else contextlib.nullcontext():
        main([*spec_on_text(assets, base, "text.txt"), *sizes, "--seed_everything=0"])
    assert re.search(
        f"precision bf16-mixed\nKernels: +WKV backend {kernel}, all fused kernels", capsys.readouterr().out
    )
    main(["export", "saved/last.ckpt"])
    tuned, before = held_out_loss("saved/rwkv_model.pth"), held_out_loss(base)
    assert tuned < before - 0.05
