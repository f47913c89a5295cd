"""Times the steps of `infctx fit`, or of a peer, each between two timings of a large matrix product.

speed.py runs this in a process of its own for each figure, and reads the result from probe.json.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from infctx.cli import main
from infctx.ops.host_memory import peak_memory

SIDE = 2048


class Meter:
    def __init__(self, model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.steps = device, []
        self.square = torch.randn(SIDE, SIDE, device=device, dtype=dtype)
        self.product = torch.empty_like(self.square)
        self.first_step_at = time.time()
        # A matrix has two long axes. RWKV's per-head tables, such as time_decay, are multiplied with nothing.
        self.matrix_parameters = sum(
            parameter.numel()
            for name, parameter in model.named_parameters()
            if parameter.squeeze().dim() >= 2 and "emb" not in name and not name.endswith(("decay", "faaaa", "r_k"))
        )

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak_rate(self) -> float:
        repeats, start = 1 if self.device.type == "cpu" else 100, self.clock()
        for _ in range(repeats):
            torch.mm(self.square, self.square, out=self.product)
        return repeats * 2 * SIDE**3 / (self.clock() - start)

    def start(self) -> None:
        if not self.steps:
            self.peak_rate()  # Its first call is slow.
        self.before, self.started = self.peak_rate(), self.clock()

    def stop(self, tokens: int) -> None:
        seconds = self.clock() - self.started
        peak = (self.before + self.peak_rate()) / 2
        share = 6 * self.matrix_parameters * tokens / seconds / peak
        self.steps.append({"seconds": seconds, "tokens_per_second": tokens / seconds, "peak": peak, "share": share})

    def write(self) -> None:
        """Medians, without the first step if there are more."""
        steps = self.steps[1:] or self.steps
        medians = {key: statistics.median(step[key] for step in steps) for key in steps[0]}
        shares = [step["share"] for step in steps]
        memory = (peak_memory(self.device) or 0) - 2 * self.square.nbytes
        rest = {"spread": max(shares) - min(shares), "timed_steps": len(steps), "gb": memory / 1e9}
        Path("probe.json").write_text(json.dumps(medians | rest | {"first_step_at": self.first_step_at}))


class Probe(Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.meter = Meter(module.model, module.device, trainer.product_dtype)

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
    meter = Meter(model, batch.device, torch.float32)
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
