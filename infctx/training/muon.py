"""Muon for the blocks' large matrices and AdamW for all other parameters, as one optimizer."""

import re
from collections.abc import Callable
from typing import Any

import torch

# The linear layers. The embedding, the head, low-rank pairs, adapters and vectors do better with AdamW.
_LARGE_MATRIX = re.compile(r"blocks\.\d+\.(att|ffn)\.(receptance|key|value|gate|output)\.weight")


def takes_muon(name: str) -> bool:
    """Tell whether Muon, rather than AdamW, updates the parameter with this name."""
    return bool(_LARGE_MATRIX.fullmatch(name))


def state_values(model: torch.nn.Module) -> float:
    """Return how many values the optimizer keeps for each trained value: one under Muon, and two under AdamW."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}
    return 2 - sum(size for name, size in sizes.items() if takes_muon(name)) / sum(sizes.values())


class Muon(torch.optim.Optimizer):
    """Holds the groups and the state, and has torch's two optimizers take each step. The parameters must have names.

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
