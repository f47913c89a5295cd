"""Exported folders in fla's own model classes, whose kernels run under Triton's interpreter. See `make test-fla`."""

import os

import pytest
import torch

from tests.ops.triton_interpreter import interpreted_fla
from tests.weights.exports import TOKENS, assert_same_logits, export, logits_of, make

pytestmark = pytest.mark.skipif(not os.environ.get("INFCTX_TEST_FLA"), reason="INFCTX_TEST_FLA is not set")


@pytest.mark.parametrize(("arch", "head_size"), [("v6", 16), ("v7", 64), ("v7", 32)])
def test_equal_logits_both_ways(arch, head_size):
    model = make(arch, n_embd=64, head_size=head_size, dim_ffn=96, quiet_heads=True)
    export("model.pth out fp32 --format fla")
    with interpreted_fla():
        import fla.models  # noqa: F401
        from transformers import AutoModelForCausalLM

        theirs, account = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
        assert type(theirs).__module__.startswith("fla.models")
        assert not any(account.values())
        assert_same_logits(logits_of(theirs), logits_of(model))
        with torch.no_grad():
            cache = theirs(TOKENS[:, :-1], use_cache=True).past_key_values
            assert_same_logits(theirs(TOKENS[:, -1:], past_key_values=cache).logits, logits_of(model)[:, -1:])
        for parameter in theirs.parameters():
            parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
        theirs.save_pretrained("trained", max_shard_size="100KB")
        assert_same_logits(logits_of("trained"), logits_of(theirs))
