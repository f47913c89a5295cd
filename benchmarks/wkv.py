"""Times the C++ WKV kernels against the chunked PyTorch form: python benchmarks/wkv.py [--shape B T H N]."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops.wkv import wkv6, wkv7

BACKENDS = ("cpp", "torch")


def make_inputs(generation: str, shape: list[int]) -> dict[str, Tensor]:
    batch, _, heads, head_size = shape
    inputs = {name: torch.randn(shape) for name in "rkv"}
    inputs["w"] = torch.randn(shape[2:] if generation == "5.2" else shape) - 3
    inputs["state"] = torch.randn(batch, heads, head_size, head_size)
    if generation == "7":
        key = F.normalize(torch.randn(shape), dim=-1)
        inputs |= {"a": -key, "b": key * torch.rand(shape)}
    else:
        inputs["u"] = torch.randn(heads, head_size)
    return {name: x.requires_grad_() for name, x in inputs.items()}


def milliseconds(inputs: dict[str, Tensor], backend: str, with_backward: bool) -> float:
    operator = wkv7 if "a" in inputs else wkv6
    start = time.perf_counter()
    with torch.set_grad_enabled(with_backward):
        outputs = operator(**inputs, backend=backend)
    if with_backward:
        torch.autograd.grad(outputs, list(inputs.values()), outputs)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=[1, 2048, 4, 64], metavar=("B", "T", "H", "N"))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"B, T, H, N = {arguments.shape}; float32; {capability}; {torch.get_num_threads()} threads; medians\n")
    print("| RWKV | Pass | cpp, ms | torch, ms | torch / cpp |\n|---|---|---|---|---|")
    for generation in ("5.2", "6", "7"):
        inputs = make_inputs(generation, arguments.shape)
        for label, with_backward in (("forward", False), ("forward and backward", True)):
            # The backends take turns, so that other load falls on both alike. The first round warms up.
            _, *rounds = (
                [milliseconds(inputs, backend, with_backward) for backend in BACKENDS]
                for _ in range(arguments.repeats + 1)
            )
            cpp, chunked = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {generation} | {label} | {cpp:.2f} | {chunked:.2f} | {chunked / cpp:.1f} |")


if __name__ == "__main__":
    main()
