"""The keys under `model:` for the optimizer and its learning rate."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from infctx.errors import UserError


def refuse(options: object, key: str, requirement: str) -> NoReturn:
    raise UserError(f"model.{key} is {getattr(options, key)!r}; it must be {requirement}.")


@dataclass(frozen=True, kw_only=True)
class RateOptions:
    """Learning rate: warm-up, then decay, then constant"""

    lr_init: float = -1.0
    """The peak learning rate, which the decay starts from. Required for training. Try 6e-4 for a small new model and
    1e-5 to fine-tune a large one. If the loss jumps or climbs, lower it."""
    lr_final: float = -1.0
    """The learning rate that the decay ends at and stays at. Small last updates let the model settle: start with a
    tenth of lr_init. A negative value keeps lr_init throughout, or is 0 with lr_type wsd. One above lr_init is
    refused."""
    lr_period: float = -1
    """When the learning rate reaches lr_final, counted from the start of the run. 0 uses lr_final at once. -1 is the
    end of the run, or 10 epochs if the run has no end. Set it if you will stop the run by hand or with
    trainer.max_time; later steps use lr_final, which wsd then needs."""
    lr_period_type: Literal["epoch", "step", "run"] = "epoch"
    """The unit of lr_period: passes over the data, optimizer steps, or the whole run, so that 0.8 is 80% of it."""
    lr_type: Literal["cosine", "linear", "wsd", "constant", "exponential"] = "cosine"
    """The shape of the decay. cosine and linear go from lr_init to lr_final, and differ little. wsd (warm-up, stable,
    decay) holds lr_init and decays linearly at the end. It keeps a checkpoint where the decay begins, so choose it for
    a run that you may want to extend. constant stays at lr_init. exponential multiplies by lr_gamma after each
    epoch."""
    lr_decay_ratio: float = 0.2
    """With lr_type wsd, the last share of the run (or of lr_period) that the decay takes. Less leaves fewer steps to
    repeat when you extend the run, but under 0.1 the model has little time to settle."""
    lr_gamma: float = 0.85
    """With lr_type exponential, the factor for each epoch. Lower it for few epochs. A positive lr_final is a floor."""
    warmup_steps: int = -1
    """Learning rate warm-up: rise from a fifth of the learning rate to its full value over the first N steps. Start
    with 10, and raise it if the loss jumps early on. -1 turns it off."""
    warmup_ratio: float = 0.0
    """The warm-up as a fraction of the run, instead of warmup_steps, so that it follows the run's length. Try 0.03."""
    layerwise_lr: bool = True
    """Train the state's decay at twice the learning rate, and RWKV-4's time_first at three times, as RWKV-LM does. Turn
    it off only to match a trainer that has one learning rate for all."""

    def check_rates(self) -> None:
        if not 0 <= self.warmup_ratio <= 1:
            refuse(self, "warmup_ratio", "a fraction of the run, between 0 and 1")
        if self.lr_period_type == "run" and self.lr_period > 1:
            refuse(self, "lr_period", "at most 1 with lr_period_type run")
        if self.warmup_ratio and self.warmup_steps > 0:
            refuse(self, "warmup_ratio", f"0 while model.warmup_steps is {self.warmup_steps}. Set one of them")
        for key in ("lr_gamma", "lr_decay_ratio"):
            if not 0 < getattr(self, key) <= 1:
                refuse(self, key, "more than 0 and at most 1")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer"""

    optimizer: dict[str, Any] | None = None
    """adamw (the default), muon, or a class, as in {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}. muon uses
    Muon for the blocks' large matrices and AdamW for the rest. Try it for pre-training, with AdamW's learning rate; it
    does not work with DeepSpeed. A class gets the learning rate and weight_decay from the keys under model:, and beta1,
    beta2 and adam_eps too unless its init_args have them. It will usually need a different learning rate."""
    beta1: float = 0.9
    """Adam's beta1, the decay of its running average of the gradient. Higher gives smoother updates that react later.
    Rarely changed."""
    beta2: float = 0.99
    """Adam's beta2, the decay of its running average of the squared gradient. Try 0.95 against spikes in the loss, at
    the price of noisier updates."""
    adam_eps: float | None = None
    """Adam's epsilon: gradients smaller than this get smaller updates. null is 1e-18 for RWKV-7 with adamw or muon, as
    in RWKV-LM, so that weights with tiny gradients learn too, and otherwise 1e-8. Rarely changed."""
    weight_decay: float = 0.01
    """Weight decay on the large matrices, which counters overfitting. Try 0.1 for long pre-training; too much makes the
    model forget."""

    def check_optimizer(self) -> None:
        for key in ("beta1", "beta2"):
            if not 0 <= getattr(self, key) < 1:
                refuse(self, key, "at least 0 and less than 1")
        if self.weight_decay < 0:
            refuse(self, "weight_decay", "0 or more")
        if self.adam_eps is not None and self.adam_eps <= 0:
            refuse(self, "adam_eps", "more than 0")
