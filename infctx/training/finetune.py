"""From the fine-tuning options to a model in which the right tensors exist and are trained."""

import math
import shlex
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infctx.config.model import ModelOptions
from infctx.errors import UserError, did_you_mean
from infctx.model.adapters import adapt, add_initial_state, block_linears
from infctx.model.matrices import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.quantized import require_bitsandbytes
from infctx.weights.adapters import DOWN, STATE, UP, Adapter, check_fit, read_adapter
from infctx.weights.fingerprint import Fingerprint
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.load import check_state_base, read_state
from infctx.weights.peft_config import LoraVariant
from infctx.weights.read import CHECKPOINT_KEY, find_file, read_file


class Tuning:
    """Changes an empty model as the options say, and keeps what a checkpoint must record of that."""

    def __init__(self, model: RWKV, options: ModelOptions, base: Fingerprint) -> None:
        self.model, self.options = model, options
        self.leaves_out_base = options.uses_lora or options.tunes_state
        self.rank, self.alpha = options.lora_r, options.lora_alpha or 2.0 * options.lora_r
        self.given: dict[str, Tensor] = {}
        self._base_names = set(model.state_dict())
        self._total = sum(parameter.numel() for parameter in model.parameters())
        if options.quantization:
            require_bitsandbytes()
        if self.leaves_out_base:
            _require_lasting_base(str(options.load_model))
            self._add_adapters(_trainable_adapter(options.load_adapter) if options.load_adapter else None, base)
        self._kept = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._freeze()
        sizes = [(name, parameter.numel(), parameter.requires_grad) for name, parameter in model.named_parameters()]
        self.trainable = sum(size for _, size, is_trained in sizes if is_trained)
        self.frozen = (
            self._total + sum(size for name, size, _ in sizes if name not in self._base_names) - self.trainable
        )
        self.shapes = {name: tuple(place.shape) for name, place in model.state_dict().items() if self.saves(name)}
        """What this run's checkpoints hold."""
        if self.trainable == 0:
            raise UserError("model.freeze_layers and model.freeze_patterns leave nothing to train. Freeze less.")

    def saves(self, name: str) -> bool:
        return not self.leaves_out_base or name in self._kept

    def record(self) -> dict[str, Any] | None:
        """None if checkpoints hold the whole model."""
        if not self.leaves_out_base:
            return None
        return {"lora_r": self.rank, "lora_alpha": self.alpha, "quantization": self.options.quantization}

    def starting_weights(self, seed: int) -> Weights:
        """Those that the model's file lacks, or that an adapter or a state file replaces. The same on every rank."""
        generator, weights = torch.Generator().manual_seed(seed), {}
        for name, shape in self.shapes.items():
            if name.endswith(DOWN):
                weights[name] = (2 * torch.rand(shape, generator=generator) - 1) * shape[1] ** -0.5
            elif name not in self._base_names:
                weights[name] = torch.zeros(shape)
        return Weights({name: LazyTensor.of(tensor) for name, tensor in (weights | self.given).items()})

    def frozen_dtypes(self, weights: Weights, compute_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the frozen parameters that can be held in 16 bits without changing the result, with their dtypes.

        A matrix takes the compute dtype, so that no matmul casts it again. If checkpoints hold it, it must keep its
        values, as the embedding must: those take the file's dtype, provided that it has 16 bits.
        """
        if compute_dtype.itemsize != 2:
            return {}
        dtypes = {}
        for name, parameter in (matrices(self.model) | {"emb.weight": self.model.emb.weight}).items():
            if parameter.requires_grad:
                continue
            if not self.saves(name) and name != "emb.weight":
                dtypes[name] = compute_dtype
            elif name in weights and weights.stored[name].dtype.itemsize == 2:
                dtypes[name] = weights.stored[name].dtype
        return dtypes

    def _add_adapters(self, adapter: Adapter | None, base: Fingerprint) -> None:
        model, options = self.model, self.options
        linears, names = [name for name, _ in block_linears(model)], [name for name, _ in model.named_parameters()]
        targets = _matching(linears, options.lora_target_modules, "lora_target_modules", "linear layer of the blocks")
        whole = _matching(names, options.lora_modules_to_save, "lora_modules_to_save")
        if adapter:
            self._check_adapter(adapter, targets)
            self.rank, self.alpha, self.given = adapter.rank, adapter.alpha, dict(adapter.tensors)
            targets, whole = set(adapter.targets), whole | set(adapter.whole_tensors)
        elif options.uses_lora and not targets:
            targets = {name for name in linears if f"{name}.weight" not in whole}
        if both := sorted(name for name in targets if f"{name}.weight" in whole):
            raise UserError(f"{both[0]} is in model.lora_target_modules and in model.lora_modules_to_save. Pick one.")

        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in whole)
        for name in linears:
            if name in targets or (options.quantization and f"{name}.weight" not in whole):
                layer = adapt(model, name, options.quantization)
                if name in targets:
                    with torch.device("meta"):
                        layer.add_lora(self.rank, self.alpha / self.rank, options.lora_dropout)
        if options.tunes_state:
            self._tune_state()
        if adapter:
            places = {
                name: parameter.shape
                for name, parameter in model.named_parameters()
                if name.endswith((DOWN, UP)) or name in adapter.tensors
            }
            check_fit(adapter.tensors, places, what := f"The adapter {options.load_adapter!r}")
            adapter.check_base(base, what, "model.load_model")

    def _tune_state(self) -> None:
        if self.model.spec.arch == "v4":
            raise UserError("model.state_tuning needs RWKV-5, 6 or 7, and this model is RWKV-4. Use model.lora_r.")
        for key in ("bptt_truncated_learning", "bptt_learning_range", "ctx_len_warmup_steps"):
            if np.any(np.greater(getattr(self.options, key), 0)):
                raise UserError(
                    f"model.{key} keeps the gradient from reaching the start of a long sample, which is all that "
                    "model.state_tuning trains. Remove the key."
                )
        add_initial_state(self.model)
        if self.options.load_state:
            self.given |= read_state(self.options.load_state, self.model.spec)
            adapted = bool(self.options.load_adapter)
            check_state_base(self.options.load_state, str(self.options.load_model), adapted=adapted)

    def _check_adapter(self, adapter: Adapter, targets: set[str]) -> None:
        options = self.options
        for key, own, theirs in (
            ("lora_r", options.lora_r, adapter.rank),
            ("lora_alpha", options.lora_alpha, adapter.alpha),
            ("lora_target_modules", sorted(targets), sorted(adapter.targets)),
        ):
            if own and own != theirs:
                theirs_is = "has other layers" if isinstance(theirs, list) else f"has {theirs}"
                raise UserError(
                    f"model.{key} is {getattr(options, key)}, but the adapter {options.load_adapter!r} {theirs_is}. "
                    "Remove the key."
                )

    def _freeze(self) -> None:
        model, options = self.model, self.options
        if options.freeze_layers > model.spec.n_layer:
            raise UserError(f"model.freeze_layers is {options.freeze_layers}, but the model has {model.spec.n_layer}.")
        parameters = dict(model.named_parameters())
        frozen = _matching(parameters.keys() | self._base_names, options.freeze_patterns, "freeze_patterns")
        first_layers = tuple(f"blocks.{layer}." for layer in range(options.freeze_layers))
        for name, parameter in parameters.items():
            if name in frozen or name.startswith(first_layers):
                parameter.requires_grad_(False)

    def __str__(self) -> str:
        methods = [f"LoRA of rank {self.rank} and alpha {self.alpha:g}"] * (self.rank > 0)
        methods += ["the initial state"] * any(name.endswith(STATE) for name in self._kept if self.leaves_out_base)
        stored = f" (the blocks' matrices in {self.options.quantization})" if self.options.quantization else ""
        counts = f"{self.trainable:,} trainable, {self.frozen:,} frozen{stored}"
        return f"{counts}: {' and '.join(methods)}" if methods else counts


def _trainable_adapter(path: str) -> Adapter:
    """Read an adapter as plain LoRA, which is all that can be trained further."""
    adapter = read_adapter(path)
    variant, outside = adapter.variant, [name for name in adapter.targets if not name.startswith("blocks.")]
    obstacles = {
        "was trained on a Hugging Face or fla model": adapter.is_for_a_port,
        f"is {variant.init}": variant.init,
        "is DoRA": variant.is_dora,
        "has a rank_pattern": variant.rank_pattern,
        "has an alpha_pattern": variant.alpha_pattern,
        f"has LoRA on {' and '.join(outside)}": outside,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise UserError(
            f"The adapter {path!r} {obstacle}, so infctx can merge it, but not train it further. Run\n"
            f"  infctx export {shlex.quote(path)} merged.pth --base MODEL\n"
            "and give merged.pth as model.load_model, with model.lora_r in the place of model.load_adapter."
        )
    alpha = adapter.alpha * math.sqrt(adapter.rank) if variant.is_rank_stabilized else adapter.alpha
    return replace(adapter, alpha=alpha, variant=LoraVariant())


def _require_lasting_base(path: str) -> None:
    if CHECKPOINT_KEY in read_file(file := find_file(path), tensors=False):
        raise UserError(
            "The checkpoints of LoRA and state tuning need model.load_model to stay as it is, and this one is a "
            f"checkpoint, which its run may replace. Make a model file of it, and name that:\n"
            f"  infctx export {shlex.quote(str(file))} base.pth fp32"
        )


def _matching(names: Iterable[str], patterns: list[str], key: str, kind: str = "part of the model") -> set[str]:
    """A pattern stands for whole pieces of a dotted name, so `key` is in `att.key.weight`, and `blocks.1` not in 10."""
    names, found = list(names), set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matches:
            pieces = {
                end for name in names for end in (*name.split("."), name.split(".", 2)[-1].removesuffix(".weight"))
            }
            advice = did_you_mean(pattern, pieces) or f" Names look like {min(names, key=len)!r} and {max(names)!r}."
            raise UserError(f"model.{key} has {pattern!r}, which names no {kind}.{advice}")
        found |= matches
    return found
