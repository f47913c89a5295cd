"""Time what Python and autograd spend on one layer of an RWKV-7 step on a GPU. It needs no GPU.

    python benchmarks/host_time.py

The real wrappers run on one token of a narrow model, and the driver's launch is left out, so next to no arithmetic
remains. A card that needs less than this time for a layer waits for the host: give it more tokens in each pass.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx.model.rwkv import new_model
from infctx.model.spec import new_spec
from infctx.ops import backends, selfcheck, step_weights
from infctx.ops.cuda import launch

LAYERS = 24


class _NoDriver:
    def launch(self, *_: object) -> None:
        pass


def seconds_per_layer(grad_cp: bool, repeats: int = 30) -> float:
    """Forward and backward, in the quickest of the repeats."""
    model, times = new_model(replace(new_spec("v7", LAYERS, 64, 8, dim_ffn=8), ranks=dict.fromkeys("wavg", 1))), []
    model.grad_cp, tokens = grad_cp, torch.zeros(1, 1, dtype=torch.int64)
    card, module = launch.Card("", (9, 0), 132), _NoDriver()
    backends.forget_choices()
    with (
        mock.patch.multiple(launch, serves=lambda _: True, card=lambda _: card, load=lambda *_: module, _stream=id),
        mock.patch.multiple(selfcheck, wkv_fault=lambda *_: None, fused_fault=lambda *_: None),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        step_weights.one_step(model.parameters(), keeps_copies=True),
    ):
        for _ in range(repeats):
            start = time.process_time()
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                hidden, _ = model.features(tokens)
            hidden.sum().backward()
            times.append(time.process_time() - start)
    backends.forget_choices()
    return min(times) / LAYERS


def main() -> None:
    torch.set_num_threads(1)
    for grad_cp in (False, True):
        print(f"grad_cp {'on' if grad_cp else 'off'}: {1e3 * seconds_per_layer(grad_cp):.2f} ms a layer")


if __name__ == "__main__":
    main()
