"""The LightningModule: one `training_step` is one whole optimizer step."""

import logging
import math
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from infctx.errors import UserError
from infctx.options.model import ModelOptions
from infctx.training import metrics
from infctx.training.datamodule import StepBatch
from infctx.training.examples import Example, documents, training_example, validation_example
from infctx.training.optimizer import configure_step, make_optimizer, make_schedule
from infctx.training.report import describe_run
from infctx.training.resume import RunRecord, align_loops, check_same_model
from infctx.training.step import StepPlan, plan_step
from infctx.training.sweep import LossSums, Sweep
from infctx.weights.load import load_model
from infctx.weights.read import find_file, fingerprint

log = logging.getLogger(__name__)


class RWKVModule(LightningModule):
    """The model and how it is trained."""

    trainer: Any

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = ModelOptions(**options)
        self.automatic_optimization = False
        if not self.options.load_model:
            raise UserError("model.load_model is not set. Name a .pth file; `infctx init` makes an untrained one.")
        self.model = load_model(
            self.options.load_model,
            wkv_backend=self.options.wkv_backend,
            grad_cp=self.options.grad_cp,
            dropout=self.options.dropout,
        ).train()
        self._base = str(find_file(self.options.load_model).resolve()), fingerprint(self.model.state_dict())
        for key in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            configured, actual = getattr(self.options, key), getattr(self.model.spec, key)
            if configured not in (None, -1, actual):
                raise UserError(
                    f"model.{key} is {configured}, but {self.options.load_model!r} has {actual}. "
                    "Remove the key, or load the model that you meant."
                )

    def setup(self, stage: str) -> None:
        trainer, options, data = self.trainer, self.options, self.trainer.datamodule.data
        device = trainer.strategy.root_device
        self.backend = self.model.backend_on(device, trainer.product_dtype)
        self._announce_own_fallback(device)
        if device.type == "cuda" and options.torch_set_float32_matmul_precision:
            torch.set_float32_matmul_precision(options.torch_set_float32_matmul_precision)
        if device.type != "cuda" and options.substep_cuda_cache_clear:
            log.warning("model.substep_cuda_cache_clear has no effect without a GPU.")
        if not options.bptt_learning and (options.bptt_learning_range > 0 or options.bptt_truncated_learning):
            log.warning(
                "With model.bptt_learning false, bptt_learning_range and bptt_truncated_learning have no effect."
            )
        if stage == "validate" and len(data.test) == 0:
            raise UserError("The data set has no test rows to validate on. Give it a test split.")
        if stage == "validate" and not trainer.limit_val_batches:
            raise UserError("trainer.limit_val_batches is 0, so there is nothing to validate on. Remove it.")
        rows, streams = trainer.datamodule.rows_per_epoch, trainer.datamodule.options.streaming
        seed = trainer.strategy.broadcast(torch.initial_seed())
        self.record = RunRecord(
            seed, trainer.samples_per_step, None if streams else rows, data.fingerprint, *self._base
        )
        if stage == "fit":
            trainer.check_run_length(rows)
            self.total_steps: int | None = trainer.total_steps(rows)
            self.schedule = make_schedule(options, trainer.steps_per_epoch(rows), self.total_steps)

    def _announce_own_fallback(self, device: torch.device) -> None:
        """Each rank builds and checks its kernels by itself, and only the first one's notices are shown."""
        if (first := self.trainer.strategy.broadcast(self.backend)) != self.backend:
            try:
                self.model.backend_on(device, self.trainer.product_dtype, first)
            except UserError as reason:
                log.error(
                    f"RANK {self.global_rank} FALLS BACK to {self.backend!r}, and all ranks wait for it. {reason}"
                )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under loss scaling a fused optimizer unscales the gradient itself, which is too late for clipping.
        return make_optimizer(self.model, fused=self._loss_scaler is None)

    def on_train_start(self) -> None:
        self.print(describe_run(self))
        self.meter = metrics.SpeedMeter()
        self._configure_next_step()

    def training_step(self, batch: StepBatch, batch_idx: int) -> None:
        step, options = self.global_step, self.options
        self.meter.start_step()
        examples = [training_example(sample, options, self.record.seed, step) for sample in documents(batch.samples)]
        self._count_rows_without_target(examples.count(None))
        plan = self._plan([example for example in examples if example is not None], options)
        sweep = Sweep(
            self.model,
            options.token_loss_threshold,
            self._backward,
            self._loss_scaler.get_scale() if self._loss_scaler else 1.0,
            self._dropout_seed(step),
        )
        self._passes = 0
        sums = sweep.train(plan.segments, plan.loss_factor)
        total_sums = self._sum_over_ranks(sums)
        self._require_finite("loss", total_sums.data.item(), batch)

        optimizer: Any = self.optimizers()
        self._batch = batch
        optimizer.step()
        optimizer.zero_grad()
        self._configure_next_step()

        self.record.samples += len(batch.samples)
        self.record.tokens += plan.total.tokens
        self.meter.end_step(plan)
        logged = (total_sums, plan.total) if options.consolidated_logging else (sums, plan.own)
        self.log_dict(
            metrics.loss_metrics(*logged)
            | metrics.position_metrics(self.record, step, batch_idx, self.global_rank)
            | self.meter.metrics(self.global_rank)
            | metrics.optimizer_metrics(self.schedule.rate(step), self._gradient_norm),
            batch_size=1,
        )
        # Lightning's own count, which numbers the log's rows, slips by one when a run resumes at a validation.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = step

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip here, where the gradient has been averaged over the ranks and its loss scale removed."""
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        self._gradient_norm = norm.item()
        if self._loss_scaler is None or self._loss_scaler.get_scale() <= 1:
            self._require_finite("gradient", self._gradient_norm, self._batch)
        elif not math.isfinite(self._gradient_norm):
            self.record.skipped_steps += 1
            log.warning(
                f"Step {self.global_step + 1} overflowed in fp16 at the loss scale {self._loss_scaler.get_scale():g}, "
                f"so it is skipped ({self.record.skipped_steps:,} so far) and the scale lowered. A few are normal."
            )
        if self.trainer.clip_value and self.trainer.clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, self.trainer.clip_value)
        elif self.trainer.clip_value:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.trainer.clip_value, norm)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate" and self.trainer.validate_loop.verbose:
            self.print(describe_run(self))
        self._validation = metrics.ValidationTotals()

    def validation_step(self, batch: StepBatch, batch_idx: int) -> None:
        examples = [validation_example(sample, self.options) for sample in documents(batch.samples)]
        # Without gradients there is never a reason to hold more than one segment.
        plan = self._plan([example for example in examples if example], ModelOptions(ctx_len=self.options.ctx_len))
        self._validation.add(self._sum_over_ranks(Sweep(self.model).evaluate(plan.segments)), plan.total)

    def on_validation_epoch_end(self) -> None:
        # The totals are the same on all ranks already; `sync_dist` only keeps Lightning from advising it.
        self.log_dict(self._validation.metrics(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.save_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_same_model(checkpoint, self, self.trainer.ckpt_path)
        if self.trainer.state.fn == "fit":
            steps_per_epoch = self.trainer.steps_per_epoch(self.trainer.datamodule.rows_per_epoch)
            align_loops(checkpoint, steps_per_epoch, self.trainer.ckpt_path)
            # It decides which device the optimizer's step counts are loaded to, and the precision may have changed.
            for group in checkpoint["optimizer_states"][0]["param_groups"]:
                group["fused"] = self._loss_scaler is None
            self.record.resume_from(checkpoint, steps_per_epoch, self.total_steps)

    def _configure_next_step(self) -> None:
        """Done ahead of the step, where callbacks look at the rate."""
        configure_step(self.trainer.optimizers[0], self.options, self.schedule.rate(self.global_step))

    def _plan(self, examples: list[Example], options: ModelOptions) -> StepPlan:
        return plan_step(examples, options, self.trainer.microbatch_size, self.global_rank, self.trainer.world_size)

    def _backward(self, objective: Tensor, is_last: bool) -> None:
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = is_last
        self.manual_backward(objective)
        self._passes += 1
        if self.options.substep_logging:
            self.print(f"step {self.global_step + 1}: backward pass {self._passes} done")
        if self.options.substep_cuda_cache_clear:
            torch.cuda.empty_cache()

    @property
    def _loss_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _dropout_seed(self, step: int) -> int | None:
        if self.options.dropout == 0:
            return None
        return int(np.random.SeedSequence([self.record.seed, step, self.global_rank]).generate_state(1)[0])

    def _sum_over_ranks(self, sums: LossSums) -> LossSums:
        return LossSums(*self.trainer.strategy.reduce(torch.stack(sums), reduce_op="sum").cpu())

    def _count_rows_without_target(self, rows: int) -> None:
        if rows and not self.record.rows_without_target:
            log.warning(
                f"Step {self.global_step + 1} skips {rows} of its rows: model.bptt_learning_range or the cutoffs leave "
                "them no trained token. Such rows are counted as train/skipped_rows."
            )
        self.record.rows_without_target += rows

    def _require_finite(self, what: str, value: float, batch: StepBatch) -> None:
        if not math.isfinite(value):
            rows = ", ".join(str(sample.row) for sample in batch.samples[:16]) + (", ..." if batch.samples[16:] else "")
            raise UserError(
                f"The {what} of step {self.global_step + 1} is {value} (training rows {rows}). The run stopped before "
                "it reached the weights. Lower model.lr_init or set trainer.gradient_clip_val, and start from the last "
                "checkpoint."
            )
