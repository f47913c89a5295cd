"""Times the steps of `infctx fit`, or of a peer, each between two timings of the device's fastest matmul.

speed.py runs this in a process of its own for each figure, and reads the result from probe.json.
"""

import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from infctx.cli import main
from infctx.ops import onednn
from infctx.ops.host_memory import peak_memory

SIDE = 2048
MOST_OUTPUTS = 4096
"""A wider layer, such as the head, is timed on this many of its outputs, so as not to set the peak memory."""


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Matmul:
    """Multiplies [rows, inputs] by [inputs, outputs]: as a linear layer does, as its backward does, or by oneDNN."""

    def __init__(self, way: str, shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> None:
        rows, inputs, outputs = shape
        self.name, self.flop, self.device = f"{way} {rows}x{inputs}x{outputs}", 2 * math.prod(shape), device
        x = torch.randn(rows, inputs, device=device, dtype=dtype)
        weight = torch.randn(outputs, inputs, device=device, dtype=dtype)
        if way == "oneDNN":
            self.call, self.nbytes = partial(onednn._onednn_linear, x, weight), x.nbytes + weight.nbytes
        else:
            out = x.new_empty(rows, outputs)
            self.call = partial(torch.mm, x, weight.T if way == "linear" else weight.view(inputs, outputs), out=out)
            self.nbytes = x.nbytes + weight.nbytes + out.nbytes

    def rate(self, least_flop: float) -> float:
        repeats, start = math.ceil(least_flop / self.flop), clock(self.device)
        for _ in range(repeats):
            self.call()
        return repeats * self.flop / (clock(self.device) - start)


def fastest_matmul(
    shapes: Iterable[tuple[int, int, int]], least_flop: float, device: torch.device, dtype: torch.dtype
) -> Matmul:
    """Tries every shape in every way, and holds the matrices of only one at a time."""
    ways = ["linear", "mm"]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        ways += ["oneDNN"] if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported() else []

    def best_rate(choice: tuple[str, tuple[int, int, int]]) -> float:
        matmul = Matmul(*choice, device, dtype)
        return max(matmul.rate(least_flop) for _ in range(3))  # The first call is slow.

    return Matmul(*max(itertools.product(ways, shapes), key=best_rate), device, dtype)


class Meter:
    def __init__(self, model: torch.nn.Module, rows: int, device: torch.device, dtype: torch.dtype) -> None:
        """`rows` is the number of tokens in a pass."""
        self.device, self.steps = device, []
        self.first_step_at = time.time()
        # A matrix has two long axes. RWKV's per-head tables, such as time_decay, are multiplied with nothing.
        matrices = [
            parameter
            for name, parameter in model.named_parameters()
            if parameter.squeeze().dim() >= 2 and "emb" not in name and not name.endswith(("decay", "faaaa", "r_k"))
        ]
        self.matrix_parameters = sum(matrix.numel() for matrix in matrices)
        layers = {(rows, x.shape[1], min(len(x), MOST_OUTPUTS)) for x in matrices if x.dim() == 2}
        largest = sorted(layers, key=lambda shape: (math.prod(shape), shape))[-4:]
        side = min(SIDE, 2 * rows)  # Smaller in toy runs only.
        self.least_flop = 2 * side**3 * (1 if device.type == "cpu" else 100)
        self.matmul = fastest_matmul([*largest, (side, side, side)], self.least_flop / 8, device, dtype)

    def peak_rate(self) -> float:
        return self.matmul.rate(self.least_flop)

    def start(self) -> None:
        if not self.steps:
            self.matmul.call()  # Its first call is slow.
        self.before, self.started = self.peak_rate(), clock(self.device)

    def stop(self, tokens: int) -> None:
        seconds = clock(self.device) - self.started
        peak = (self.before + self.peak_rate()) / 2
        share = 6 * self.matrix_parameters * tokens / seconds / peak
        self.steps.append({"seconds": seconds, "tokens_per_second": tokens / seconds, "peak": peak, "share": share})

    def write(self) -> None:
        """Medians, without the first step if there are more."""
        steps = self.steps[1:] or self.steps
        medians = {key: statistics.median(step[key] for step in steps) for key in steps[0]}
        shares = [step["share"] for step in steps]
        memory = (peak_memory(self.device) or 0) - self.matmul.nbytes
        rest = {"spread": max(shares) - min(shares), "timed_steps": len(steps), "gb": memory / 1e9}
        rest |= {"peak_matmul": self.matmul.name, "first_step_at": self.first_step_at}
        Path("probe.json").write_text(json.dumps(medians | rest))


class Probe(Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.meter = Meter(module.model, module.options.ctx_len, module.device, trainer.compute_dtype)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.tokens = module.record.tokens
        self.meter.start()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self.meter.stop(module.record.tokens - self.tokens)

    def on_train_end(self, *_: Any) -> None:
        self.meter.write()


def time_peer(name: str, device: str, layers: int, width: int, vocabulary: int, tokens: int) -> None:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary, "use_cache": False}
    if name == "transformers":
        from transformers import RwkvConfig, RwkvForCausalLM

        model = RwkvForCausalLM(RwkvConfig(**sizes, context_length=tokens))
    else:
        from rwkv7_hf import RWKV7Config, RWKV7ForCausalLM

        model = RWKV7ForCausalLM(RWKV7Config(**sizes))
    model.to(device).train()
    optimizer, batch = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        torch.randint(vocabulary, (1, tokens), device=device),
    )
    meter = Meter(model, tokens, batch.device, torch.float32)
    for _ in range(2):
        meter.start()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        meter.stop(tokens)
    meter.write()


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        main([*sys.argv[1:], "--trainer.callbacks+=__main__.Probe"])
    else:
        time_peer(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
