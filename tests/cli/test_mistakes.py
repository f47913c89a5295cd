"""Each mistake ends in a few lines that name it, before anything is trained."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from infctx.cli import main
from infctx.config.load import load_config
from tests.models import random_sample


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--model.load_model=modle.pth", "'modle.pth' does not exist. Did you mean 'model.pth'"),
        ("--model.load_model=config.yml", "'config.yml'.*no RWKV model"),
        ("--model.load_model=null", "load_model is not set"),
        ("--model.n_embd=768", "n_embd is 768, but 'model.pth' has 16"),
        ("--model.dim_ffn=56", "dim_ffn is 56, but 'model.pth' has 64"),
        ("--model.ctx_length=8", "Did you mean 'ctx_len'"),
        ("--model.tokenizer=neox", "belongs under `data:`"),
        ("--model.ctx_len=0", "ctx_len is 0; it must be at least 1"),
        ("--model.ctx_len=long", "model.ctx_len: Expected int or auto. Got value: long"),
        ("--model.ctx_len=null", "ctx_len is empty or null"),
        ("--model.lr_init=-1", "lr_init is not set"),
        ("--model.lr_type=cos", "lr_type.*cosine.*linear.*cos"),
        ("--model.dropout=1", "dropout is 1.0"),
        ("--model.ctx_len_warmup_steps=[1]", "ctx_len_warmup_steps.*one entry for each"),
        ("--model.wkv_backend=cp", "Did you mean 'cpp'"),
        ("--data.multi_column_masking=[true]", "multi_column_train_mask"),
        ("--data.data_path=s3://me:secret@bucket/set", "holds a login"),
        ("--trainer.max_epoch=2", "Did you mean 'max_epochs'"),
        ("--trainer.max_epochs=all", "trainer.max_epochs: Expected int or null. Got value: all"),
        ("--trainer.accumulate_grad_batches=2", r"target_batch_size \(4\) and .*accumulate_grad_batches \(2\)"),
        ("--trainer.microbatch_size=0", "microbatch_size is 0"),
        ("--trainer.precision=bf16-true", "round small updates away"),
        ("--trainer.strategy=dpp", "Did you mean 'ddp'?"),
        ("--trainer.strategy=deepspeed_stage2", "Did you mean 'deepspeed_stage_2'?"),
        ("--trainer.max_nonfinite_steps=0", "it must be at least 1"),
        ("--trainer.val_check_interval=50", "an epoch has only 1"),
        ("--trainer.callbacks.init_args.dirpth=x", "Did you mean 'dirpath'"),
        ("--trainer.callbacks.init_args.save_top_k=-3", "save_top_k=-3"),
        ("--trainer.callbacks.init_args.dirpath=model.pth/saved", "Cannot write checkpoints"),
        ("--trainer.logger.init_args.name=x", "needs a logger"),
        ("--auto-resume-ckpt-dir=auto", "needs a checkpoint directory"),
        ("--ckpt_path=gone.ckpt", "'gone.ckpt' does not exist"),
        ("--trainer.ctx_len=3", "belongs under `model:`"),
        ("--model.target_batch_size=3", "belongs under `trainer:`"),
        ("--trainer.callbacks.init_args.monitor=val_loss", "'val_loss', which is never logged.*validation/loss"),
        ("--trainer.strategy=ddp_spawn", "Use 'ddp'"),
        ("--trainer.val_check_interval=0", "set trainer.limit_val_batches to 0"),
        ("--trainer.default_root_dir=model.pth", "is a file"),
        ("--auto-resume-ckpt-dir=model.pth", "a file. Name its directory"),
        ("--seed_everything=-4", "seed_everything is -4"),
    ],
)
def test_a_bad_setting(project, refusal, override, message):
    assert re.search(message, refusal(project.fit, override))
    assert not list(project.folder.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n  max_epoch: 1\n", "Did you mean 'max_epochs'"),
        ("modle:\n  ctx_len: 1\n", "Did you mean 'model.ctx_len'"),
        ("data:\n  tokeniser: neox\n", "Did you mean 'tokenizer'"),
        ("model:\n  ctx_len: 1\n  ctx_len: 2\n", "line 3.*'ctx_len' is given twice"),
        ("model:\n\tctx_len: 1\n", "line 2 is not valid YAML"),
        ("model: big.pth\n", "`model:` is 'big.pth'"),
        ("", "is not a config"),
    ],
)
def test_a_bad_config(project, refusal, text, message):
    Path("bad.yml").write_text(text)
    assert re.search(message, refusal(main, ["fit", "-c", "bad.yml"]))


def test_a_missing_config_or_command(project, refusal):
    assert "Cannot read the config 'gone.yml'" in refusal(main, ["fit", "-c", "gone.yml"])
    assert "-c CONFIG" in refusal(main, ["fit"])
    assert "Put -c before" in refusal(main, ["fit", "config.yml"])
    assert "Did you mean 'generate'" in refusal(main, ["generat"])


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there(project, refusal):
    message = refusal(project.fit, "--trainer.accelerator=gpu")
    assert re.fullmatch(r"trainer.accelerator is 'gpu', but .*'cpu' or 'auto'.*\n", message)


def test_a_token_beyond_the_vocabulary(project, refusal):
    rows = [random_sample(5), random_sample(9)]
    rows[1].tokens[4] = 50
    project.use_rows(rows)
    assert re.search(r"[Rr]ow 1 .* 50", refusal(project.fit), re.DOTALL)


def test_a_diverged_run_stops(project, refusal):
    message = refusal(project.fit, "--model.lr_init=1e38", "--model.adam_eps=1e-8", "--trainer.max_epochs=5")
    assert "The run stops at step 4: 3 step(s) in a row" in message
    project.save_to("saved", ("Spoil", {"steps": [1, 2]}))
    assert "All 2 step(s) of this run were skipped" in refusal(project.fit, "--trainer.max_epochs=2")


@pytest.mark.parametrize(
    ("override", "notice"),
    [
        ("--model.lr_init=0", "will not change"),
        ("--model.warmup_steps=5", "within its 5 model.warmup_steps"),
        ("--trainer.min_epochs=2", "only hold off early stopping"),
    ],
)
def test_a_doubtful_setting_gets_a_warning(project, capsys, override, notice):
    project.fit(override)
    assert notice in capsys.readouterr().err


def test_a_flag_before_the_config_still_wins(project):
    main(["fit", "--model.lr_init=0.25", *project.arguments()])
    assert project.logged("trainer/learning_rate") == [0.25]


def test_data_is_prepared_before_its_model_exists(project, capsys):
    Path("rows.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    settings = ["--data.source=json", "--data.source_data_dir=rows.jsonl", "--data.tokenizer=bytes"]
    main(["prepare", "--data.data_path=built", "--model.load_model=typo.pth", *settings])
    notices = capsys.readouterr().err
    assert "'typo.pth' does not exist" in notices


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--model.ctx_lem=8", "Did you mean 'ctx_len'"),
        ("--model.ctx_len=0", "ctx_len is 0; it must be at least 1"),
        ("--model.ctx_len=long", "model.ctx_len: Expected int or auto. Got value: long"),
        ("--trainer.max_epochs=all", "Expected int or null"),
        ("--data.text_rechunk_size=1", "text_rechunk_size is 1"),
    ],
)
def test_a_mistake_that_needs_no_torch_is_found_without_it(project, override, message):
    without_torch = "import sys; sys.modules['torch'] = None; from infctx.cli import main; main()"
    command = [sys.executable, "-c", without_torch, "fit", *project.arguments(override)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr


def test_real_configs_load(assets):
    files = [*(assets / "configs").rglob("*.y*ml"), assets / "spec/config-example.yaml"]
    configs = [file for file in files if "trainer:" in file.read_text()]
    assert len(configs) > 20
    for config in configs:
        if "multi_column_masking" not in config.read_text():
            load_config(["-c", str(config), "--model.sample_prompts+=Hi", "--data.tokenizer=world"])
