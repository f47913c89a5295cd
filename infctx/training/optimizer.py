"""AdamW, Muon, or an optimizer of the user's choice, with RWKV-LM's parameter groups."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from infctx.config.model import ModelOptions
from infctx.errors import UserError, did_you_mean
from infctx.model.adapters import is_state_tensor
from infctx.model.rwkv import RWKV

if TYPE_CHECKING:  # It needs Lightning, and benchmarks/kernels.py builds an optimizer with only torch.
    from infctx.training.hardware import StrategyTraits

# These update each element of a parameter independently, so sharding does not change their result.
_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Lion", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_OWN_GROUP_KEYS = ("params", "param_names", "lr", "lr_multiplier", "decays", "is_state")
# The linear layers. The embedding, the head, low-rank matrices, adapters and vectors do better with AdamW.
_MUON_MATRIX = re.compile(r"blocks\.\d+\.(att|ffn)\.(receptance|key|value|gate|output)\.weight")


class Muon(torch.optim.Optimizer):
    """torch's Muon for the blocks' large matrices and its AdamW for the rest, as one optimizer of named parameters.

    Muon's update is scaled to the usual size of AdamW's, so that one learning rate and weight decay serve both.
    `betas`, `eps` and `fused` are AdamW's arguments. Any further ones go to `torch.optim.Muon`.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        fused: bool = True,
        **muon_arguments: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps, "fused": fused})
        muon_arguments.setdefault("adjust_lr_fn", "match_rms_adamw")
        muon = torch.optim.Muon(self._groups(of_muon=True), **muon_arguments)
        adamw = torch.optim.AdamW(self._groups(of_muon=False), fused=fused)
        self._parts = {muon: ("lr", "weight_decay"), adamw: ("lr", "weight_decay", "betas", "eps")}

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        # The step runs within the run's autocast, and fp16 would replace the bf16 of Muon's matmuls.
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            for part, settings in self._parts.items():
                part.state = self.state  # Loading a checkpoint replaces the state and the groups.
                for group, own in zip(part.param_groups, self.param_groups, strict=True):
                    group.update({key: own[key] for key in settings})
                part.step()
        return loss

    def _groups(self, of_muon: bool) -> list[dict[str, Any]]:
        named = (zip(group["param_names"], group["params"], strict=True) for group in self.param_groups)
        return [{"params": [tensor for name, tensor in pairs if takes_muon(name) == of_muon]} for pairs in named]


_NAMED = {"adamw": torch.optim.AdamW, "muon": Muon}


def takes_muon(name: str) -> bool:
    return bool(_MUON_MATRIX.fullmatch(name))


def muon_fraction(model: RWKV) -> float:
    """Return the fraction of the trained values that Muon, rather than AdamW, would update."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}
    return sum(size for name, size in sizes.items() if takes_muon(name)) / sum(sizes.values())


class Defaults(NamedTuple):
    """The values of the settings that a config leaves at null. A resumed run keeps those that it began with."""

    adam_eps: float = 1e-8
    gradient_clip_val: float = 0.0

    @classmethod
    def of(cls, arch: str, optimizer: type) -> "Defaults":
        """Follow RWKV-LM for RWKV-7. Other optimizers keep the usual epsilon, which a quantized state needs."""
        if arch != "v7":
            return cls()
        return cls(1e-18 if optimizer in (torch.optim.AdamW, torch.optim.Adam, Muon) else cls().adam_eps, 1.0)


def parameter_groups(model: RWKV) -> list[dict[str, Any]]:
    """Group the trained parameters. The groups depend on the model alone, so that any options can resume them."""
    multipliers = model.lr_multipliers()
    groups: dict[tuple[float, bool, bool], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_large_matrix = name.endswith((".weight", ".miss_block")) and parameter.dim() == 2
            groups[multipliers.get(name, 1.0), is_large_matrix, is_state_tensor(name)].append((name, parameter))
    return [
        {"params": parameters, "lr_multiplier": multiplier, "decays": decays, "is_state": is_state}
        for (multiplier, decays, is_state), parameters in sorted(groups.items())
    ]


def make_optimizer(model: RWKV, fused: bool, options: ModelOptions | None = None) -> torch.optim.Optimizer:
    options = options or ModelOptions()
    chosen, arguments = optimizer_class(options), optimizer_arguments(options)
    if chosen in _NAMED.values() and not arguments:
        arguments = {"fused": fused}
    return chosen(parameter_groups(model), lr=1.0, **arguments)


def optimizer_class(options: ModelOptions) -> type:
    if options.optimizer is None:
        return torch.optim.AdamW
    path, arguments = options.optimizer.get("class_path"), optimizer_arguments(options)
    if options.optimizer.keys() - {"class_path", "init_args"} or not isinstance(path, str):
        raise UserError(f"model.optimizer is {options.optimizer}; it takes a class_path and, optionally, init_args.")
    for name, key in (("lr", "lr_init"), ("weight_decay", "weight_decay")):
        if name in arguments:
            raise UserError(f"model.optimizer.init_args has {name}. Set model.{key} instead.")
    try:
        chosen = _NAMED.get(path.removeprefix("torch.optim.").lower())
        chosen = chosen or resolve_name(path if "." in path else f"torch.optim.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        known = [f"torch.optim.{name}" for name in torch.optim.__all__] if "torch" in path else list(_NAMED)
        advice = did_you_mean(path, known)
        raise UserError(f"model.optimizer.class_path {path!r} cannot be imported: {error}.{advice}") from error
    if not (isinstance(chosen, type) and issubclass(chosen, torch.optim.Optimizer)):
        raise UserError(f"model.optimizer.class_path {path!r} is not a torch optimizer.")
    return chosen


def check_optimizer(model: RWKV, options: ModelOptions, strategy: "StrategyTraits") -> None:
    """Check the optimizer against the run and on toy parameters, so that it cannot fail after the data is built."""
    if options.optimizer is None:
        return
    chosen = optimizer_class(options)
    if chosen is Muon and strategy.zero_stage:
        raise UserError(
            "model.optimizer muon needs whole matrices, and DeepSpeed hands it flat shards. "
            "Set trainer.strategy to fsdp or ddp, or model.optimizer to adamw."
        )
    if chosen is Muon and not muon_fraction(model):
        raise UserError(
            "model.optimizer muon is for the blocks' large matrices, and this run freezes them all. "
            "Set model.optimizer to adamw."
        )
    if strategy.is_sharded and chosen is not Muon and chosen.__name__ not in _ELEMENTWISE:
        raise UserError(
            f"{chosen.__name__} may give another result on the shards that DeepSpeed and FSDP hand it. "
            f"Use ddp, or one of {', '.join(sorted(_ELEMENTWISE))}."
        )
    toys = [{"params": [(str(shape), nn.Parameter(torch.ones(shape)))]} for shape in ((2, 2), (1, 1, 2))]
    try:
        step = inspect.signature(chosen(toys, lr=1.0, **optimizer_arguments(options)).step).parameters
        if "closure" in step and step["closure"].default is not None:
            raise ValueError("it needs to compute the loss several times a step")
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UserError(f"model.optimizer {options.optimizer['class_path']} cannot be used: {error}") from error


def configure_step(
    optimizer: torch.optim.Optimizer, options: ModelOptions, learning_rate: float, adam_eps: float
) -> None:
    adam_settings = {"betas": (options.beta1, options.beta2), "eps": adam_eps}
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * (group["lr_multiplier"] if options.layerwise_lr else 1.0)
        if group["is_state"] and options.state_lr:
            group["lr"] *= options.state_lr / options.lr_init
        group["weight_decay"] = options.weight_decay if group["decays"] else 0.0
        for key, value in adam_settings.items():
            if key not in optimizer_arguments(options) and _same_type(group.get(key), value):
                group[key] = value


def saved_learning_rate(optimizer_states: list[dict[str, Any]]) -> float | None:
    """Return the learning rate in a checkpoint's optimizer states. DeepSpeed's hold none."""
    groups = [group for state in optimizer_states for group in state.get("param_groups", [])]
    return next((float(group["lr"]) for group in groups if group.get("lr_multiplier") == 1 and "lr" in group), None)


def restore_group_state(optimizer: torch.optim.Optimizer, saved_groups: list[dict[str, Any]]) -> None:
    """Restore the running values that some optimizers keep in their groups. Constructor arguments stay unchanged."""
    settings = {*_OWN_GROUP_KEYS, *inspect.signature(type(optimizer)).parameters}
    by_kind = {_kind(group): group for group in saved_groups}
    for group in optimizer.param_groups:
        saved = by_kind.get(_kind(group)) or by_kind.get((*_kind(group)[:2], False), {})
        group.update({key: value for key, value in saved.items() if key not in settings})


def _kind(group: dict[str, Any]) -> tuple[float, bool, bool]:
    """Identify a group. In earlier checkpoints, a tuned state has none of its own."""
    return group["lr_multiplier"], group["decays"], group.get("is_state", False)


def optimizer_arguments(options: ModelOptions) -> dict[str, Any]:
    return dict((options.optimizer or {}).get("init_args") or {})


def _same_type(own: object, value: object) -> bool:
    return isinstance(own, float) if isinstance(value, float) else isinstance(own, tuple | list) and len(own) == 2
