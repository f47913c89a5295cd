import pytest
import torch

from benchmarks.convergence import compare


@pytest.mark.slow
def test_200_steps_in_fused_bf16_follow_fp32_as_closely_as_unfused_ones(assets):
    text = torch.tensor(list((assets / "data" / "tinyshakespeare.txt").read_bytes()))
    curve, fused, unfused = compare(text, "v7", seed=0, steps=200, device=torch.device("cpu"))
    assert curve[-10:].mean() < curve[:10].mean() - 2
    # Rounding sends each run its own way: between seeds, either distance varies by a factor of two.
    assert 0 < fused < min(2 * unfused, 0.02)
