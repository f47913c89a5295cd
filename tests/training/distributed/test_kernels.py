"""Ranks use the same kernels, and gradients that the matmuls add up themselves still reach every rank."""

import os
from unittest import mock

import pytest

from infctx.ops import devices, selfcheck
from infctx.ops.fused.formulas import SquaredRelu
from tests.cuda.emulation import emulated_gpu
from tests.models import relative_error, worst_error
from tests.project import clipped, joined, largest_difference, plain_update
from tests.widening import widening_matmuls

_held = []  # A context that is dropped would be left.


def enter(context):
    _held.append(context)
    context.__enter__()


def as_on_a_card():
    enter(mock.patch.object(devices, "cpu_has_bf16", return_value=True))
    enter(widening_matmuls())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true", "fsdp"])
def test_gradients_that_were_added_in_the_matmul_are_reduced(project, strategy):
    """Each rank has several segments, so its last pass hands autograd no gradient. fp32 sums leave no rounding."""
    project.config["trainer"] |= {"precision": "bf16", "max_steps": 1, "target_batch_size": 2, "limit_val_batches": 0}
    project.use_rows([sample for sample in project.train if len(sample.tokens) in (33, 17)][::-1])
    project.config["model"] |= {"ctx_len": 8}
    project.start("auto", devices=1, before=as_on_a_card).wait()
    expected = project.update()
    output = project.start(strategy, before=as_on_a_card).wait().output
    assert ("weights cast once a step" in output) == (strategy != "fsdp")
    assert worst_error(project.update(), expected) < 1e-4
    exact = plain_update(project, [project.train], [200], clip=clipped(0.5))
    assert relative_error(joined(expected), joined(exact)) < 0.1


def with_a_fault_on_rank_1():
    enter(emulated_gpu())
    if os.environ["LOCAL_RANK"] == "1":
        selfcheck.fused_fault = lambda kernel, _: "it is odd" if isinstance(kernel.formula, SquaredRelu) else None
        selfcheck.wkv_fault = lambda *_: "it is odd too"


@pytest.mark.slow
def test_a_kernel_that_fails_on_one_rank_is_used_by_none(project):
    project.use_model("v4")
    output = project.start("ddp", before=with_a_fault_on_rank_1).wait().output
    assert "Rank 1 cannot use the kernel 'SquaredRelu(64)', so no rank does: it is odd." in output
    assert "WKV backend torch, 4 of 5 fused kernels" in output
    expected = plain_update(project, project.steps, [200] * 3, clip=clipped(0.5))
    assert largest_difference(project.update(), expected) < 1e-5
