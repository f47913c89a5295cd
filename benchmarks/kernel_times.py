"""Time the kernels, their alternatives and whole training steps, for kernels.py."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch

from benchmarks.kernel_setup import (
    MODELS,
    UNCUT,
    Benchmark,
    Rows,
    Shape,
    Step,
    name_of,
    segments_of,
    table,
    without_fallback,
)
from infctx.bptt.sweep import Sweep
from infctx.config.model import ModelOptions
from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.ops import step_weights
from infctx.ops.backends import WKV_KERNELS, Backend
from infctx.ops.cuda import launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.formulas import Formula, Kind, LossRows, SoftmaxLoss
from infctx.ops.selfcheck import OPERATORS, make_wkv_case
from infctx.training.flops import flops_per_token, peak_flops
from infctx.training.optimizer import configure_step, make_optimizer

BYTES_PER_PARAMETER = 16
"""An fp32 weight, its gradient and AdamW's two moments."""


class Timings(Benchmark):
    may_run_out_of_memory = True

    def run(self, parts: Sequence[str]) -> None:
        dtype = name_of(self.dtype)
        if "wkv" in parts:
            columns = [*self.wkvs, *(name + UNCUT for name in self.ours if self.on_gpu)]
            title = f"WKV forward and backward in ms, {dtype}{' (fla runs in float32)' if self.on_gpu else ''}"
            table(title, ["RWKV", "B, T, H, N", *columns], self.wkv_times(columns))
        if "fused" in parts:
            title = "Between the matmuls: forward and backward in ms, {}, {:,} x {:,} tokens (the loss: one row)"
            table(title.format(dtype, *self.sizes.fused), ["Formula", "fused", "unfused"], self.fused_times())
        if "steps" in parts:
            variants = ["default", *(["cuda_recurrent", "no weight copies", "fla"] if self.on_gpu else [])]
            variants += ["unfused", "torch"]
            header = ["Model", "Rows x tokens", "grad_cp", "Passes", *variants]
            table(f"RWKV-7 optimizer steps, {dtype}", header, self.step_rates(variants))

    def wkv_times(self, columns: list[str]) -> Rows:
        for generation, shape in itertools.product(OPERATORS, self.sizes.timed):
            cells = [self.wkv_cell(self.wkv_time, name, generation, self.dtype, shape) for name in columns]
            yield [generation[1:], str(shape)[1:-1], *cells]

    def wkv_time(self, name: str, generation: str, dtype: torch.dtype, shape: Shape) -> str:
        trial = make_wkv_case(generation, shape, dtype, reset_rate=0, device=self.device)
        function = WKV_KERNELS[name.removesuffix(UNCUT)].implementation.wkv
        with contextlib.ExitStack() as patches:
            for module in (wkv7_chunked, wkv_recurrent) if name.endswith(UNCUT) else ():
                patches.enter_context(mock.patch.object(module, "span_count", return_value=1))
            return f"{1000 * self.seconds(lambda: trial.results(function)):.2f}"

    def fused_times(self) -> Rows:
        for formula in self.formulas():
            yield [str(formula), *(self.cell(self.fused_time, formula, is_fused) for is_fused in (True, False))]

    def fused_time(self, formula: Formula, is_fused: bool) -> str:
        backend = Backend(self.dtype, fused={formula: self.fused_kernel(formula, self.dtype)} if is_fused else {})
        signature, (rows, tokens, *_) = formula.signature(), self.sizes.fused

        def normal(kind: Kind, *size: int) -> torch.Tensor:
            size = size or ((rows,) if kind is Kind.STATE else (rows, tokens))
            return torch.randn(*size, formula.width, dtype=kind.dtype(self.dtype), device=self.device)

        if isinstance(formula, SoftmaxLoss):
            weights = torch.ones(tokens, device=self.device)
            loss_rows = LossRows(weights.long(), weights, torch.empty_like(weights), threshold=0.0, l2wrap=1e-4)
            work = partial(backend.softmax_loss_, normal(Kind.COMPUTE, tokens), loss_rows, True)
            return f"{1000 * self.seconds(work):.2f}"
        inputs = [normal(kind).requires_grad_() for kind in signature.inputs]
        parameters = [normal(Kind.FP32, 1)[0].requires_grad_() for _ in range(signature.parameters)]
        d_outputs = list(map(normal, signature.outputs))

        def both_passes() -> None:
            torch.autograd.grad(backend.run(formula, inputs, parameters), inputs + parameters, d_outputs)

        return f"{1000 * self.seconds(both_passes):.2f}"

    def step_rates(self, variants: list[str]) -> Rows:
        for name, steps in itertools.groupby(self.sizes.steps, lambda step: step.model):
            model = self.model("v7", MODELS[name]) if self.fits(MODELS[name]) else None
            for step in steps:
                cells = [self.cell(self.step_rate, model, step, v) if model else "does not fit" for v in variants]
                passes = f"{step.passes}{', one long sample' if step.chained else ''}"
                yield [name, f"{step.rows} x {step.tokens:,}", "on" if step.grad_cp else "off", passes, *cells]
            del model

    def fits(self, sizes: tuple[int, int, int]) -> bool:
        if self.device.type != "cuda":
            return True
        with torch.device("meta"):
            needed = BYTES_PER_PARAMETER * sum(map(torch.numel, RWKV(new_spec("v7", *sizes)).parameters()))
        return needed < torch.cuda.get_device_properties(self.device).total_memory

    def step_rate(self, model: RWKV, step: Step, variant: str) -> str:
        """The work of `fit` on one device: the passes, clipping and fused AdamW. fp16's loss scaling is left out."""
        if variant in WKV_KERNELS and not self.takes(variant, "v7", self.dtype):
            return "-"
        model.wkv_backend = variant if variant in WKV_KERNELS else "auto"
        model.fused_kernels, model.grad_cp = variant != "unfused", step.grad_cp
        without_fallback(model.backend_on(self.device, self.dtype))
        optimizer = make_optimizer(model, fused=True)
        configure_step(optimizer, ModelOptions(), learning_rate=1e-5, adam_eps=1e-8)
        samples, length = (1, step.passes * step.tokens) if step.chained else (step.passes, step.tokens)
        batches = torch.randint(model.spec.vocab_size, (samples, step.rows, length + 1))
        segments = [segment for batch in batches for segment in segments_of(batch, step.tokens)]
        tokens = step.passes * step.rows * step.tokens

        def take_step() -> None:
            model.zero_grad()
            with (
                step_weights.one_step(model.parameters(), keeps_copies=variant != "no weight copies"),
                torch.autocast(self.device.type, self.dtype, enabled=self.dtype.itemsize == 2, cache_enabled=False),
            ):
                Sweep(model).train(segments, 1 / tokens)
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise RuntimeError(f"the gradient of {step.model} is not finite with {variant}")
            optimizer.step()

        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        try:
            rate = tokens / self.seconds(take_step, 3)
        finally:
            model.zero_grad()
        figures = [f"{rate:,.0f} tokens/s"]
        if self.on_gpu and (peak := peak_flops(launch.card(self.device).name, self.dtype)):
            figures.append(f"{rate * flops_per_token(model) / peak:.0%} MFU")
        else:
            figures.append(f"{rate * flops_per_token(model) / 1e12:.3g} TFLOP/s")
        if self.device.type == "cuda":
            figures.append(f"{torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB")
        return ", ".join(figures)

    def seconds(self, work: Callable[[], object], most_repeats: int = 99) -> float:
        """The median, after one run that warms up."""
        times = []
        for _ in range(1 + min(self.sizes.repeats, most_repeats)):
            start = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])
