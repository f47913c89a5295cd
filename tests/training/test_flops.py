"""The FLOPs behind MFU, against torch's own count of the matmuls that a step runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from infctx.config.model import ModelOptions
from infctx.model.building import matrices
from infctx.training.flops import TokenFlops, flops_per_token, peak_flops
from infctx.training.starting_model import Tuning
from tests.models import random_model

ARCHS = ["v4", "v5.0", "v5.2", "v6", "v7"]
TOKENS = torch.arange(5)[None]


def counted_flops(work):
    work()  # The kernels' self-check must not be counted.
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("arch", ARCHS)
def test_full_training(arch):
    model = random_model(arch)
    assert counted_flops(lambda: model(TOKENS)[0].sum().backward()) == 5 * flops_per_token(model)


@pytest.mark.parametrize("arch", ARCHS)
def test_rounding_the_matrices_changes_nothing_in_16_bits(arch):
    model = random_model(arch)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = model(TOKENS)[0]
        for matrix in matrices(model).values():
            matrix.data = matrix.data.bfloat16()
        assert torch.equal(model(TOKENS)[0], expected)


def test_frozen_matrices_need_less():
    model = random_model("v7", n_layer=3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(("blocks.1.ln1", "blocks.2.ffn")))
    assert counted_flops(lambda: model(TOKENS)[0].sum().backward()) == 5 * flops_per_token(model)


@pytest.mark.slow
def test_quantized_matrices_count_as_frozen_ones():
    def flops(**options):
        model = random_model("v7")
        Tuning(model, ModelOptions(load_model="tests/stored/adapter-1/model.pth", lora_r=2, **options), "")
        return flops_per_token(model)

    pytest.importorskip("bitsandbytes")
    assert flops(quantization="nf4") == flops() < flops_per_token(random_model("v7"))


def test_tokens_that_skip_the_head_or_the_backward_pass():
    model = random_model("v7")

    def step():
        with torch.no_grad():
            _, state = model.features(TOKENS[:, :3])
        model.head(model.features(TOKENS, state)[0][0, :2]).sum().backward()

    assert counted_flops(step) == TokenFlops.of(model).total(tokens=8, state_only=3, trained=2)


def test_a_peak_is_given_only_for_the_very_card_and_dtype():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "NVIDIA H100 PCIe", "NVIDIA GeForce RTX 4090")
    assert [round(peak_flops(name, torch.bfloat16) / 1e13) for name in names] == [99, 84, 76, 17]
    assert (peak_flops("Tesla T4", torch.float16), peak_flops("Tesla T4", torch.bfloat16)) == (65e12, None)
    assert peak_flops(names[0], torch.float32) is None
    for name in ("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA GeForce RTX 4090 D", "NVIDIA H200 MIG 1g.18gb", "cpu"):
        assert peak_flops(name, torch.bfloat16) is None
