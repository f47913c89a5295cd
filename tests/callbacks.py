"""Callbacks that make things happen to a run at a chosen point."""

import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback


class AtPass(Callback):
    """Acts on one rank, as the network is called for the given time within a step or the validation after it."""

    def __init__(self, step: int, call: int = 1, rank: int = 0, in_validation: bool = False):
        self.step, self.call, self.rank, self.in_validation = step, call, rank, in_validation
        self.calls = 0

    def on_fit_start(self, trainer, module):
        def count(*_):
            step = trainer.global_step + (not self.in_validation)
            if (step, trainer.global_rank, trainer.validating) == (self.step, self.rank, self.in_validation):
                self.calls += 1
                if self.calls >= self.call:
                    self.act(trainer, is_first=self.calls == self.call)

        module.model.ln_out.register_forward_pre_hook(count)


class Signal(AtPass):
    def __init__(self, number: int, step: int, call: int = 1, rank: int = 0, in_validation: bool = False):
        super().__init__(step, call, rank, in_validation)
        self.number = number

    def act(self, trainer, is_first):
        if is_first:
            os.kill(os.getpid(), self.number)
            while not trainer.coordinator.stop_signal:
                time.sleep(0.01)
        else:
            print("one more pass")


class Fail(AtPass):
    def act(self, trainer, is_first):
        raise ZeroDivisionError("on purpose")


class Hang(AtPass):
    def act(self, trainer, is_first):
        print("hanging", flush=True)
        time.sleep(600)


class Spoil(Callback):
    """On one rank and in the given steps, makes the loss NaN, or only the gradient infinite."""

    def __init__(self, steps: list[int], rank: int = 0, loss: bool = False):
        self.steps, self.rank, self.loss = steps, rank, loss

    def on_fit_start(self, trainer, module):
        def spoil(_, inputs, output):
            if trainer.global_step + 1 in self.steps and trainer.global_rank == self.rank and output.requires_grad:
                if self.loss:
                    return output * float("nan")
                output.register_hook(lambda gradient: gradient + float("inf"))
            return output

        module.model.ln_out.register_forward_hook(spoil)


class Draw(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.log("draw", random.random() + np.random.rand() + torch.rand(()).item(), batch_size=1)


class PeakMemory(Callback):
    """Prints how far this rank's own memory, without mapped files, has risen while the model was set up."""

    def setup(self, trainer, module, stage):
        self.start = self.peak = _anonymous_bytes()
        self.is_sampling = True
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while self.is_sampling:
            self.peak = max(self.peak, _anonymous_bytes())
            time.sleep(0.002)

    def on_validation_start(self, trainer, module):
        self.is_sampling = False
        print(f"rise {self.peak - self.start} from {self.start}")


def _anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


class HooksGradients(Callback):
    """Watches one matrix and one vector as wandb does, and masks the embedding's gradient."""

    def on_train_start(self, trainer, module):
        model = module.model
        model.emb.weight.register_hook(torch.zeros_like)
        for parameter in (model.head.weight, model.blocks[0].att.key.weight, model.blocks[1].att.x_r):
            parameter.register_hook(lambda gradient: gradient.data.clone())
        self.sums = 0
        model.blocks[1].ffn.key.weight.register_post_accumulate_grad_hook(self.count)

    def count(self, _):
        self.sums += 1

    def on_after_backward(self, trainer, module):
        assert self.sums == 1
        self.sums = 0


class TakesOwnGradients(Callback):
    def on_before_backward(self, trainer, module, loss):
        self.on_after_backward(trainer, module)

    def on_after_backward(self, trainer, module):
        logits, _ = module.model(torch.ones(1, 5, dtype=torch.int64))
        assert torch.autograd.grad(logits.square().sum(), module.model.blocks[0].att.key.weight)[0].any()


class FailIn(Callback):
    """Raises in a hook of one rank, or of all, once the run has taken that many steps."""

    def __init__(self, hook: str, after_step: int, rank: int | None = None):
        def fail(trainer, *_, **__):
            if trainer.global_step == after_step and rank in (None, trainer.global_rank):
                raise ZeroDivisionError("on purpose")

        setattr(self, hook, fail)


class FailInUpdate(Callback):
    """Raises once the optimizer has changed some of the weights."""

    def __init__(self, step: int):
        self.step = step

    def on_fit_start(self, trainer, module):
        def fail(*_):
            if trainer.global_step + 1 == self.step:
                raise ZeroDivisionError("on purpose")

        trainer.optimizers[0].register_step_post_hook(fail)
