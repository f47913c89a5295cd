"""Price a training step of RWKV-7 at an H100's ceilings. This is a model and not a measurement: it bounds the speed.

    python benchmarks/cost_model.py              needs no GPU
    python benchmarks/cost_model.py --details    also the bytes of each elementwise operation

The real sweep runs on fake tensors, which have shapes and no memory. Each of torch's operators and each of our kernels
costs the longer of its arithmetic and its memory traffic, with no cache hits. The step is one segment, so that segment
pays for the whole 16-bit copy of the weights. The optimizer and communication are left out, and the host is
priced by the launch: host_time.py measures what it really takes.
"""

import argparse
import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx.bptt.segment import Segment
from infctx.bptt.sweep import Sweep
from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.ops import backends, cross_entropy, matmul, selfcheck, step_weights
from infctx.ops.cuda import launch
from infctx.training.flops import flops_per_token, peak_flops

CARD = launch.Card("NVIDIA H100 80GB HBM3", (9, 0), 132)
MATMUL_FLOPS, BANDWIDTH = 798e12, 3.0e12
"""What the card sustains, each a little under its datasheet."""
LEAST_SECONDS, HOST_SECONDS = 2.5e-6, 8e-6
"""Of any launch: on the card, and on the host."""
MMA_FLOPS = 2 * 16 * 8 * 16
RECURRENT_SECONDS = 10e-3 / (8 * 4096 * 4096) / 21
"""The recurrent WKV7 is bound by its instructions. This is for one multiply-add on each state entry of one token and
channel, of which both passes take 21 (docs/kernels.md)."""
RECURRENT_MULTIPLY_ADDS = {"sweep": 5, "summar": 7, "key_gradients": 11}

_FREE = ("empty", "detach", "_unsafe_view", "prim.", "lift_fresh")
_MATMULS = ("mm", "addmm", "addmm_", "bmm")
_TOUCHES_ROWS = {"embedding": 2, "index_add_": 3, "index_select": 2}
"""These touch only as many rows of a large matrix as there are indices: how often they move those."""


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    rows: int
    length: int
    grad_cp: bool
    vocabulary: int = 65536


SHAPES = (
    Shape("0.1B", 12, 768, 1, 2048, True),
    Shape("1.5B", 24, 2048, 1, 2048, True),
    Shape("1.5B", 24, 2048, 8, 2048, False),
    Shape("7.2B", 32, 4096, 4, 10240, True),
)


class Meter(TorchDispatchMode):
    """Adds up the launches, and the seconds and bytes of each kind: matmul, WKV and elementwise."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.seconds: dict[str, float] = defaultdict(float, matmul=0, elementwise=0, WKV=0)
        self.elementwise: Counter[str] = Counter()
        self.wkv_bytes = 0

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if op.is_view or any(word in str(op) for word in _FREE):
            return result
        moved = _bytes_in((args, args[0] if name == "_foreach_add_" else result))
        if name in _MATMULS:
            right = [x for x in args if isinstance(x, Tensor)][-1]
            self._add("matmul", moved, 2 * result.numel() * right.shape[-2] / MATMUL_FLOPS)
        else:
            if name in _TOUCHES_ROWS:
                moved = _TOUCHES_ROWS[name] * (args[-1] if name == "index_add_" else result).nbytes
            self.elementwise[name] += moved
            self._add("elementwise", moved)
        return result

    def run_kernel(
        self,
        program: launch.Program,
        kernel: str,
        blocks: int,
        threads: int,
        arguments: Sequence[launch.Argument],
        *,
        shared_bytes: int = 0,
        work: launch.Work = launch.Work(),  # noqa: B008
    ) -> None:
        """Takes the place of `launch.run`. A kernel gets only what it reads or writes, workspaces included."""
        moved = _bytes_in(arguments) + work.extra_bytes
        if formula := dict(program.defines).get("FORMULA"):
            self.elementwise[f"{formula}, {kernel.removeprefix('fused_')}"] += moved
            self._add("elementwise", moved)
            return
        self.wkv_bytes += moved
        arithmetic = work.matrix_instructions * MMA_FLOPS / MATMUL_FLOPS
        if "chunked" not in program.source:
            entries = max((x.numel() for x in arguments if isinstance(x, Tensor) and x.itemsize == 2), default=0)
            count = sum(count for part, count in RECURRENT_MULTIPLY_ADDS.items() if part in kernel)
            arithmetic = entries * count * RECURRENT_SECONDS
        self._add("WKV", moved, arithmetic)

    def take_seconds(self) -> float:
        """Return the card's or the host's time, whichever is longer, and start again from zero."""
        seconds = max(sum(self.seconds.values()), self.launches * HOST_SECONDS)
        self.launches = 0
        self.seconds.clear()
        return seconds

    def _add(self, kind: str, moved: int, arithmetic: float = 0.0) -> None:
        self.seconds[kind] += max(moved / BANDWIDTH, arithmetic, LEAST_SECONDS)
        self.launches += 1


def _bytes_in(tree: object) -> int:
    """An expanded tensor counts as the memory behind it."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tree_leaves(tree) if isinstance(x, Tensor))


class Price(NamedTuple):
    tokens_per_second: float
    mfu: float
    launches_per_layer: float
    elementwise_bytes: Counter[str]
    """By operation. Like `wkv_bytes`, for each token, channel and layer."""
    wkv_bytes: float
    shares: dict[str, float]
    """Of the card's time."""
    host_share: float
    """The host's time over the card's. Above 1, the card waits for launches."""


@contextlib.contextmanager
def _as_on_the_card(meter: Meter) -> Iterator[None]:
    """Fake CPU tensors stand for the card's, since a CPU build of torch cannot run autograd on another device."""
    backends.forget_choices()
    rows_per_chunk = cross_entropy.rows_per_chunk
    with (
        mock.patch.multiple(launch, serves=lambda _: True, card=lambda _: CARD, run=meter.run_kernel),
        mock.patch.multiple(selfcheck, wkv_fault=lambda *_: None, fused_fault=lambda *_: None),
        mock.patch.object(matmul, "can_accumulate_in_fp32", return_value=True),
        mock.patch.object(cross_entropy, "rows_per_chunk", lambda size, _, dtype: rows_per_chunk(size, False, dtype)),
    ):
        try:
            yield
        finally:
            backends.forget_choices()


class _Slice(Segment):
    """A segment that is one rank's slice already, since fake tensors cannot be cut by their values."""

    def slice_for(self, group: object) -> Segment:
        return self


@contextlib.contextmanager
def tracing(
    shape: Shape, meter: Meter, wkv_backend: str = "auto", fused_kernels: bool = True
) -> Iterator[tuple[RWKV, Segment]]:
    """Yield a fake model and a full segment, within a step. Enter the meter to count torch's operators too."""
    count = shape.rows * shape.length
    tokens = torch.zeros(shape.rows, shape.length, dtype=torch.int64)
    # The sweep reads these two on the host, where they must have values.
    flags = {"resets": tokens.bool().numpy(), "gradient_rows": tokens[:, 0].bool().numpy()}
    with _as_on_the_card(meter), FakeTensorMode():
        spec = new_spec("v7", shape.layers, shape.width, shape.vocabulary)
        model = RWKV(spec, wkv_backend=wkv_backend, fused_kernels=fused_kernels, grad_cp=shape.grad_cp)
        for parameter in model.parameters():  # As in every segment of a step but its first.
            parameter.grad = torch.zeros_like(parameter)
        segment = _Slice(
            tokens=torch.zeros(tokens.shape, dtype=torch.int64),
            positions=torch.arange(count),
            targets=torch.zeros(count, dtype=torch.int64),
            weights=torch.ones(count),
            needs_state=False,
            **flags,
        )
        autocast = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
        with step_weights.one_step(model.parameters(), keeps_copies=True), autocast:
            yield model, segment


def price(shape: Shape, wkv_backend: str = "auto", fused_kernels: bool = True) -> Price:
    meter, count = Meter(), shape.rows * shape.length
    with tracing(shape, meter, wkv_backend, fused_kernels) as (model, segment), meter:
        Sweep(model).train([segment], 1 / count)
    card_seconds, host_seconds = sum(meter.seconds.values()), meter.launches * HOST_SECONDS
    rate, entries = count / max(card_seconds, host_seconds), count * shape.width * shape.layers
    return Price(
        tokens_per_second=rate,
        mfu=rate * flops_per_token(model) / peak_flops(CARD.name, torch.bfloat16),
        launches_per_layer=meter.launches / shape.layers,
        elementwise_bytes=Counter({name: moved / entries for name, moved in meter.elementwise.items()}),
        wkv_bytes=meter.wkv_bytes / entries,
        shares={kind: seconds / card_seconds for kind, seconds in meter.seconds.items()},
        host_share=host_seconds / card_seconds,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wkv-backend", choices=("cuda_chunked", "cuda_recurrent"), default="auto")
    parser.add_argument("--unfused", action="store_true", help="as with model.fused_kernels: false")
    parser.add_argument("--details", action="store_true", help="list the elementwise operations' bytes")
    args = parser.parse_args(arguments)
    print(f"Priced for an {CARD.name}, not measured. Bytes are for each token, channel and layer.\n")
    header = ["Shape", "grad_cp", "Elementwise bytes", "WKV bytes", "Launches a layer", "Tokens/s", "MFU"]
    header += ["Matmul / elementwise / WKV time", "Host / card time"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    details = []
    for shape in SHAPES:
        found, name = price(shape, args.wkv_backend, not args.unfused), f"{shape.name}, {shape.rows} x {shape.length:,}"
        cells = [name, "on" if shape.grad_cp else "off", f"{found.elementwise_bytes.total():.0f}"]
        cells += [f"{found.wkv_bytes:.0f}", f"{found.launches_per_layer:.0f}", f"{found.tokens_per_second / 1e3:.1f}k"]
        cells += [f"{found.mfu:.0%}", " / ".join(f"{share:.0%}" for share in found.shares.values())]
        print(f"| {' | '.join(cells)} | {found.host_share:.2f} |", flush=True)
        largest = (f"{operation} {moved:.1f}" for operation, moved in found.elementwise_bytes.most_common(16))
        details.append(f"\n{name}: {'; '.join(largest)}")
    if args.details:
        print(*details, sep="\n")


if __name__ == "__main__":
    main()
