"""What the ranks exchange, how long they wait for it, and how they part."""

import re
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.comm.torch import build_shm_op
from lightning.pytorch import Callback
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from infctx.model.building import matrices
from infctx.ops import devices
from infctx.training.callbacks import metrics
from infctx.training.distributed.coordinator import DistributedCoordinator
from infctx.training.distributed.deepspeed import import_deepspeed
from infctx.training.flops import TokenFlops
from infctx.weights.read import read_checkpoint, weights_in
from infctx.weights.write import save_model
from tests.models import relative_error
from tests.project import clipped, deepspeed, joined, plain_update


def watch_fsdp():
    devices.cpu_has_bf16 = lambda: True
    metrics.peak_flops = lambda name, dtype: 1e9
    gather, reduce = _fsdp_collectives.DefaultAllGather.__call__, _fsdp_collectives.DefaultReduceScatter.__call__

    def gathers(self, output_tensor, *arguments, **named):
        print(f"gathers {output_tensor.nbytes} bytes")
        return gather(self, output_tensor, *arguments, **named)

    def reduces(self, output_tensor, *arguments, **named):
        print(f"reduces {output_tensor.dtype}")
        return reduce(self, output_tensor, *arguments, **named)

    _fsdp_collectives.DefaultAllGather.__call__, _fsdp_collectives.DefaultReduceScatter.__call__ = gathers, reduces


@pytest.mark.slow
def test_fsdp_gathers_matrices_in_16_bits_and_trains_as_one_process_does(project, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    project.config["trainer"] |= {"precision": "bf16", "max_steps": 1, "gradient_clip_val": None}
    # With one row in each segment, and a power of two for the ranks, both runs round the same numbers.
    project.use_rows([row for row in project.train if len(row.tokens) in (17, 33)])
    alone = joined(project.fit().update())
    output = project.start("fsdp", before=watch_fsdp).wait().output

    model, exact = project.model(), joined(plain_update(project, [project.train], [200]))
    assert relative_error(joined(project.update()), alone) < 1e-5 < 1e-3 < relative_error(alone, exact)
    in_16_bits = set(matrices(model).values())

    def gathered_bytes(parameter):
        padded_rows = len(parameter) + len(parameter) % 2
        return padded_rows * parameter[0].numel() * (2 if parameter in in_16_bits else 4)

    expected = {sum(map(gathered_bytes, unit.parameters())) for _, unit in model.units()}
    assert set(map(int, re.findall(r"gathers (\d+) bytes", output))) == expected
    assert set(re.findall(r"reduces (\S+)", output)) == {"torch.float32"}
    saved = weights_in(read_checkpoint(project.last_checkpoint), "")
    assert {stored.dtype for stored in saved.stored.values()} == {torch.float32}

    flops_per_second = 1000 * project.logged("perf/cluster/kTokens_per_sec_step")[0] * sum(TokenFlops.of(model))
    assert project.logged("perf/mfu") == [pytest.approx(flops_per_second / 2e9)]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "ranks"), [("v6", 2), ("v7", 1)])
def test_fsdp_in_16_bits_with_a_frozen_base_uneven_shards_and_validation(project, monkeypatch, arch, ranks):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    project.use_model(arch)
    save_model(project.model(), Path("model.pth"), torch.bfloat16)
    project.use_rows([row for row in project.train if len(row.tokens) in (17, 33)])
    project.config["trainer"] |= {"precision": "bf16", "max_steps": 1}
    project.config["model"] |= {"lora_r": 3, "lora_modules_to_save": ["ln1", "head"]}
    alone, loss = joined(project.fit().update()), project.logged("validation/loss")
    project.start("fsdp", devices=ranks, before=watch_fsdp).wait()
    assert relative_error(joined(project.update()), alone) < 1e-5
    checkpoint = project.last_checkpoint
    project.start("fsdp", f"--ckpt_path={checkpoint}", devices=ranks, command="validate", before=watch_fsdp).wait()
    assert project.logged("validation/loss") == pytest.approx(loss, rel=1e-3)


@pytest.mark.slow
def test_an_fp16_overflow_on_one_rank_skips_the_fused_step_on_all(project):
    plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
    project.use_model("v6")
    project.config["trainer"] |= {"plugins": plugin, "max_steps": 2}
    project.save_to("saved", ("Spoil", {"steps": [1], "rank": 1})).start("fsdp").wait()
    assert project.logged("train/skipped_steps") == [1, 1]
    expected = plain_update(project, project.steps[1:2], [200], clip=clipped(0.5))
    assert relative_error(joined(project.update("saved")), joined(expected)) < 0.02


class PrintTimeout(Callback):
    def on_train_end(self, trainer, module):
        backend = trainer.strategy.engine.optimizer.dp_process_group._get_backend(torch.device("cpu"))
        print(f"waits for {backend.options._timeout}")


def add_a_child():
    """Under NCCL a child cannot exit until the rank that waits for it has destroyed the process group too."""
    child = mock.Mock(poll=lambda: None, wait=lambda _: print(f"the child is stuck: {dist.is_initialized()}"))
    wait = DistributedCoordinator.wait_for_ranks
    DistributedCoordinator.wait_for_ranks = lambda coordinator, _: wait(coordinator, [child])


@pytest.mark.slow
def test_deepspeed_keeps_the_timeout_and_no_rank_stalls_at_exit(project):
    strategy = deepspeed(1)
    strategy["init_args"]["timeout"] = "2:00:00"
    callback = f"--trainer.callbacks+={__name__}.PrintTimeout"
    output = project.start(strategy, callback, "--trainer.max_steps=1", before=add_a_child).wait().output
    assert re.findall("waits for (.*)", output) == [str(timedelta(hours=2))] * 2
    assert re.findall("the child is stuck: (.*)", output) == ["False"] * 2
    assert "Traceback" not in output


def test_deepspeed_probes_none_of_its_operators(monkeypatch):
    operators = import_deepspeed().ops
    monkeypatch.delitem(vars(operators), "__compatible_ops__")
    monkeypatch.setattr(operators, "_probe_compatible_ops", lambda: pytest.fail("The builders were probed."))
    import_deepspeed()
    assert build_shm_op() is None
