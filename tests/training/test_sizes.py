"""`auto` takes the fastest sizes that fit, and neither its choice nor a lack of memory changes what is learned."""

import re
import resource
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from infctx.config.load import load_config
from infctx.model.rwkv import RWKV
from infctx.ops.host_memory import _proc_entry
from infctx.training import sizing
from infctx.training.planning import build_run, set_up_run
from infctx.training.trainer import TrainerClasses, build_trainer
from infctx.training.workload import Sizes, Workload
from infctx.weights.read import read_checkpoint
from tests.models import random_sample, worst_error
from tests.project import largest_difference, slow

AUTO = ["--trainer.microbatch_size=auto", "--model.grad_cp=auto"]


class Cap(Callback):
    """From a step on, one rank has no memory for a pass of more tokens than this, in its forward or backward half."""

    def __init__(self, tokens: int, step: int = 1, rank: int = 0, in_backward: bool = False):
        self.tokens, self.step, self.rank, self.in_backward = tokens, step, rank, in_backward

    def on_fit_start(self, trainer, module):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        def check(_, inputs, output):
            is_capped = trainer.global_step + 1 >= self.step and trainer.global_rank == self.rank
            if is_capped and output.requires_grad and inputs[0].numel() > self.tokens:
                output.register_hook(fail) if self.in_backward else fail()

        module.model.emb.register_forward_hook(check)


def cap(**arguments):
    return f"--trainer.callbacks+={ {'class_path': f'{__name__}.Cap', 'init_args': arguments} }"


def sizes_in(checkpoint):
    return Sizes(*read_checkpoint(Path(checkpoint))["infctx"]["sizes"])


def workload(project, *flags, gpu_memory=None):
    config = load_config(project.arguments(*flags))
    trainer = build_trainer(TrainerClasses(config))
    run = build_run(set_up_run(config, trainer, 0, trains=True), trainer)
    if gpu_memory:
        run = replace(run, hardware=replace(run.hardware, device=torch.device("cuda"), planned_memory=gpu_memory))
    return Workload(run)


def test_the_defaults_are_auto_and_give_the_same_weights(project, capsys):
    expected = project.fit().update()
    del project.config["trainer"]["microbatch_size"], project.config["model"]["grad_cp"]
    assert largest_difference(project.fit().update(), expected) < 1e-5
    assert re.search(r"Auto: +microbatch_size: [2-9], grad_cp: false", capsys.readouterr().out)
    assert largest_difference(project.fit("--model.ctx_len=auto").update(), expected) < 1e-5
    assert sizes_in(project.last_checkpoint).ctx_len >= 69


@pytest.mark.parametrize(
    ("flag", "key", "value"),
    [
        ("--model.bptt_truncated_learning=true", "ctx_len", 2048),
        ("--model.bptt_learning_range=1", "ctx_len", 2048),
        ("--model.ctx_len_cutoffs=[32]", "ctx_len", 2048),
        ("--model.dropout=0.1", "microbatch_size", 1),
    ],
)
def test_a_size_that_the_result_depends_on_is_not_tuned(project, flag, key, value):
    ranked = workload(project, *AUTO, "--model.ctx_len=auto", flag).ranked
    assert len(ranked) > 1
    assert {getattr(sizes, key) for sizes in ranked} == {value}


def test_auto_never_changes_the_batch(project):
    found = workload(project, *AUTO, "--trainer.target_batch_size=-1", "--trainer.accumulate_grad_batches=3")
    assert found.run.batch.samples_per_step == 3
    assert found.ranked[0].microbatch_size > 1


def test_a_gpu_gets_large_passes_and_a_cpu_those_that_its_cache_holds(project):
    project.use_rows([random_sample(513, seed) for seed in range(32)])
    flags = [*AUTO, "--model.ctx_len=auto", "--trainer.target_batch_size=32"]
    assert workload(project, *flags).ranked[0] == Sizes(1, 2048, False)
    assert workload(project, *flags, gpu_memory=80e9).ranked[0] == Sizes(8, 2048, False)

    found = workload(project, *flags, gpu_memory=80e9)
    sizes, estimate = sizing.choose_sizes(found, 80e9)
    for _ in range(3):
        room = estimate.total - 1
        _, estimate = sizing.choose_sizes(found, room)
        assert estimate.total < room
    ladder = [sizes]
    while smaller := found.smaller(ladder[-1]):
        ladder.append(smaller)
    assert ladder[-1] == Sizes(1, 128, True)
    assert len(set(ladder)) == len(ladder)


def test_a_split_sample_gets_the_widest_segments_that_it_fills(project):
    project.use_rows([random_sample(8 * 4096 + 1)])
    flags = [*AUTO, "--model.ctx_len=auto", "--trainer.target_batch_size=1", "--trainer.devices=8"]
    split = workload(project, *flags, gpu_memory=80e9)
    assert split.ranked[0] == Sizes(1, 4096, False)
    assert split._layout(65536).tokens == 4096
    whole = workload(project, *flags, "--model.bptt_learning=false")
    assert whole.fullest_segment(Sizes(1, 128)) == (1, 4096)


def test_a_step_in_tokens_may_fill_more_rows_than_a_typical_one_has_samples(project):
    project.use_rows([random_sample(length) for length in (*[16] * 8, 3000)])
    found = workload(project, "--trainer.target_batch_size=-1", "--trainer.target_batch_tokens=128")
    assert found.run.typical_samples == 1
    assert found.fullest_segment(Sizes(8, 16)) == (8, 16)


@pytest.mark.parametrize("in_backward", [slow(False), True])
def test_a_step_that_runs_out_of_memory_is_redone(project, capsys, in_backward):
    expected = project.fit("--trainer.max_epochs=3").update()
    project.fit("--trainer.max_epochs=3", *AUTO, cap(tokens=20, step=2, in_backward=in_backward))
    assert largest_difference(project.update(), expected) < 1e-5
    assert re.search(r"Step 2 ran out of memory at \d x 16 tokens.*redone at", capsys.readouterr().err)
    assert sizes_in(project.last_checkpoint).microbatch_size == 1


@pytest.mark.slow
def test_without_smaller_sizes_the_run_is_saved_and_the_advice_works(project, capsys):
    expected = project.fit("--trainer.max_epochs=2").update()
    flags = ["--trainer.max_epochs=2", "--auto-resume-ckpt-dir=auto", *AUTO, cap(tokens=10, step=2)]
    with pytest.raises(SystemExit, match="2"):
        project.save_to(every_n_train_steps=100).fit(*flags)
    message = capsys.readouterr().err
    assert "saved up to step 1" in message
    project.fit(*flags, *re.search(r"(?m)^  (--.*ctx_len=8)", message)[1].split())
    assert largest_difference(project.update("saved"), expected) < 1e-5


@pytest.mark.slow
def test_a_resumed_run_keeps_its_sizes_until_the_settings_change(project):
    flags = [*AUTO, "--auto-resume-ckpt-dir=auto", "--trainer.max_epochs=3"]
    expected = project.save_to("whole").fit(*flags, cap(tokens=20)).update("whole")
    project.save_to().fit(*flags, cap(tokens=20), "--trainer.max_steps=1")
    assert worst_error(project.fit(*flags).update("saved"), expected) == 0
    assert sizes_in("saved").microbatch_size == 1
    project.fit(*flags, "--trainer.max_epochs=4", "--model.ctx_len=auto")
    assert sizes_in("saved").ctx_len > 16


@pytest.mark.parametrize("method", ["", slow("--model.lora_r=2 --model.quantization=nf4")])
def test_a_trial_pass_finds_what_fits_and_leaves_no_trace(project, monkeypatch, capsys, method):
    flags = [*method.split(), "--trainer.max_epochs=2", "--trainer.callbacks+=tests.callbacks.Draw"]
    expected = project.fit(*flags, "--model.grad_cp=false").update()
    draws, features = project.logged("draw"), RWKV.features

    def capped(model, tokens, *others):
        if model.spec.vocab_size > 8 and model.training and tokens.numel() > 20:  # The estimate's probe has 8.
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return features(model, tokens, *others)

    monkeypatch.setattr(RWKV, "features", capped)
    monkeypatch.setattr(sizing, "_SURE_FRACTION", 0)
    assert worst_error(project.fit(*flags, *AUTO).update(), expected) == 0
    assert project.logged("draw") == draws
    messages = capsys.readouterr().err
    assert "A trial pass of" in messages
    assert "redone" not in messages


class SameSizes(Callback):
    def on_train_end(self, trainer, module):
        assert module.sizes == trainer.strategy.broadcast(module.sizes)


SAME_SIZES = f"--trainer.callbacks+={__name__}.SameSizes"


def rank_1_prefers_other_sizes():
    """As a rank with another GPU would."""
    smaller = Workload.smaller

    def by_rank(workload, sizes):
        return Sizes(2, 4, True) if torch.distributed.get_rank() else smaller(workload, sizes)

    Workload.smaller = by_rank


@pytest.mark.slow
def test_ranks_redo_a_step_together(project):
    project.config["trainer"] |= {"max_epochs": 2, "sequence_parallel": 1}
    expected = project.fit().update()
    ranks = project.start("ddp", *AUTO, SAME_SIZES, cap(tokens=20, step=2, rank=1), before=rank_1_prefers_other_sizes)
    assert "Step 2 ran out of memory" in ranks.wait().output
    assert largest_difference(project.update(), expected) < 1e-5


def fail_the_first_trial_on_rank_1():
    rank_1_prefers_other_sizes()
    results, passes_trial = [False], sizing.passes_trial
    sizing._SURE_FRACTION = 0
    sizing.passes_trial = lambda *x: results.pop() if torch.distributed.get_rank() and results else passes_trial(*x)


@pytest.mark.slow
def test_sharded_ranks_agree_after_a_trial_pass(project):
    expected = project.fit().update()
    output = project.start("fsdp", *AUTO, SAME_SIZES, before=fail_the_first_trial_on_rank_1).wait().output
    tried, used = (
        re.search(rf"{label} +(\d x .* grad_cp \w+)", output)[1] for label in ("A trial pass of", "Segments:")
    )
    assert used != tried
    assert largest_difference(project.update(), expected) < 1e-5


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (_proc_entry("/proc/self/status", "VmData") + 330_000_000,) * 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_under_a_real_cap_auto_finishes_what_the_largest_sizes_cannot(project):
    project.use_model("v7", n_layer=6, n_embd=128)
    project.use_rows([random_sample(4097)])
    expected = project.fit("--model.ctx_len=512").update()
    largest = project.start("auto", "--model.ctx_len=4096", "--model.grad_cp=false", devices=1, before=limit_memory)
    assert "Out of memory" in largest.wait(2).output
    project.start("auto", *AUTO, "--model.ctx_len=auto", devices=1, before=limit_memory).wait()
    assert sizes_in(project.last_checkpoint) != Sizes(1, 4096, False)
    assert worst_error(project.update(), expected) < 1e-3
