"""Run the forward and backward passes of one batch on this rank, in lockstep with the other ranks."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from infctx.bptt.objective import LossSums, Objective
from infctx.bptt.plan import StepPlan
from infctx.bptt.preference import Scores
from infctx.bptt.score import example_losses, total_loss
from infctx.bptt.segment import Runner, Segment, no_lockstep
from infctx.bptt.sweep import Sweep
from infctx.errors import RunStopped
from infctx.model.sequence_parallel import SequenceGroup
from infctx.ops.devices import is_out_of_memory
from infctx.ops.step_weights import one_step, paused
from infctx.training.distributed.step import Lockstep, OptimizerStep, StepAbandoned, lockstep_vote
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.run import Run
from infctx.training.sizing import release_memory


class _Report:
    """What a step returns, and what callbacks find under "report" in their `outputs`."""

    @classmethod
    def in_outputs(cls, outputs: STEP_OUTPUT) -> Self:
        assert isinstance(outputs, Mapping)
        return outputs["report"]


@dataclass
class StepReport(_Report):
    step: int
    """The number of steps before this one."""
    start_time: float
    plan: StepPlan
    own_sums: LossSums
    total_sums: LossSums
    gradient_norm: float
    """The norm before clipping. If it is not finite, the step was skipped."""
    loss_scale: float | None
    """The step's fp16 loss scale, or None if it cannot be lowered."""
    rows_without_target: int
    preference: Scores | None = None


@dataclass
class ValidationReport(_Report):
    total_sums: LossSums
    plan: StepPlan
    example_losses: Tensor
    """The summed cross-entropy of each of `plan.examples`."""
    preference: Scores | None = None


class RedoStep(Exception):
    """Some rank ran out of memory in this step, and all ranks have left it cleanly."""


@dataclass
class Passes:
    """The passes that `plan` lays out. `group` holds the ranks that share this one's samples, if any do."""

    run: Run
    trainer: InfctxTrainer
    stepper: OptimizerStep
    plan: StepPlan
    group: SequenceGroup | None
    keeps_weight_copies: bool
    _backward_passes = 0
    _is_exchanging = False

    def train(
        self, objective: Objective, dropout_seed: int | None, can_shrink: Callable[[], object]
    ) -> tuple[LossSums, LossSums]:
        """Accumulate the gradient, and return the loss sums of this rank and of all ranks.

        Raises `RedoStep` if memory runs out and `can_shrink` finds smaller sizes.
        """
        plan, stepper, device = self.plan, self.stepper, self.run.hardware.device
        # Scoring is never abandoned: the other ranks would wait for this one's sums.
        scorer = self._scorer(lambda: False, dropout_seed)
        reduce = partial(self.trainer.strategy.reduce, reduce_op="sum") if self.trainer.world_size > 1 else None
        weights = objective.example_weights(plan.examples, partial(example_losses, scorer, plan, reduce))
        sweep = Sweep(
            scorer.model,
            objective,
            self._backward,
            stepper.loss_scale,
            network=stepper.network,
            agree=lockstep_vote(stepper.lockstep, device, self._is_told_to_stop, self.group),
            dropout_seed=dropout_seed,
            pin_memory=scorer.pin_memory,
            group=self.group,
            boundary_bytes=self.run.config.model.boundary_bytes(device.type == "cpu"),
        )
        return self._sum_over_ranks(sweep, partial(sweep.train, plan.segments, plan.loss_factor, weights), can_shrink)

    def score(self) -> ValidationReport:
        runner, losses = self._scorer(self._is_told_to_stop), torch.zeros(len(self.plan.examples), dtype=torch.float64)
        _, total_sums = self._sum_over_ranks(runner, partial(total_loss, runner, self.plan.segments, losses))
        if self.trainer.world_size > 1:  # Apple's GPU, which is always alone, has no float64.
            losses = self.trainer.strategy.reduce(losses.to(runner.device), reduce_op="sum").cpu()
        return ValidationReport(total_sums, self.plan, losses)

    def _scorer(self, should_stop: Callable[[], bool], dropout_seed: int | None = None) -> Runner:
        """Return a runner for passes without gradients. Only sharded weights keep those in lockstep."""
        lockstep = Lockstep.EVERY_PASS if self.stepper.lockstep is Lockstep.EVERY_PASS else Lockstep.NONE
        return Runner(
            self.run.start.model,
            network=self.stepper.network,
            agree=lockstep_vote(lockstep, self.run.hardware.device, should_stop, self.group),
            dropout_seed=dropout_seed,
            pin_memory=self.run.data_options.dataloader_pin_memory,
            group=self.group,
        )

    def _sum_over_ranks(
        self, runner: Runner, work: Callable[[], LossSums], can_shrink: Callable[[], object] = lambda: False
    ) -> tuple[LossSums, LossSums]:
        """Return the sums of `work` on this rank and on all. If any rank must stop or start over, all do so here."""
        strategy, is_sharded, stop, failure = self.trainer.strategy, self.run.hardware.strategy.is_sharded, 0, 0
        try:
            with nullcontext() if is_sharded else one_step(runner.model.parameters(), self.keeps_weight_copies):
                sums = work()
        except StepAbandoned:
            stop = 1
        except (MemoryError, RuntimeError) as error:
            # A rank cannot leave a step while the others wait for it within a pass.
            if is_sharded or self.group or self._is_exchanging or not (is_out_of_memory(error) and can_shrink()):
                raise
            failure = 1
        if failure:  # Only out here has the error released the pass's activations.
            release_memory(runner.device)
        if stop or failure:
            is_ddp = self.stepper.lockstep is Lockstep.LAST_PASS and self.trainer.world_size > 1
            if is_ddp and isinstance(runner, Sweep):
                runner.agree = no_lockstep
                runner.train([Segment.dummy()], 0.0)  # The others may be waiting for this rank's gradient.
            sums = LossSums(*torch.zeros(len(LossSums._fields), dtype=runner.sum_dtype, device=runner.device))
        flags = [sums.data.new_full((), flag) for flag in (stop, failure)]
        *totals, stops, failures = strategy.reduce(torch.stack([*sums, *flags]), reduce_op="sum").cpu()
        if stops:
            own_signal = torch.tensor(self.trainer.coordinator.stop_signal, device=runner.device)
            raise RunStopped(int(strategy.reduce(own_signal, reduce_op="max")))
        if failures:
            raise RedoStep
        return sums, LossSums(*totals)

    def _is_told_to_stop(self) -> bool:
        return bool(self.trainer.coordinator.stop_signal)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._is_exchanging = is_last and self.trainer.world_size > 1
        with paused():  # Callbacks run before and after `backward`, and may take gradients of their own.
            self.stepper.backward(loss, is_last)
        self._backward_passes += 1
        if self.run.config.model.substep_logging:
            step = self.trainer.global_step + 1
            self.trainer.lightning_module.print(f"step {step}: backward pass {self._backward_passes} done")
        if self.run.config.model.substep_cuda_cache_clear:
            torch.cuda.empty_cache()
