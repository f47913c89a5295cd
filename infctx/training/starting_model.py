"""The model that a run starts from. It stays empty until it is known which part of it each rank holds."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from infctx.config.model import ModelOptions
from infctx.errors import UserError, did_you_mean
from infctx.model.adapters import (
    QuantizedLinear,
    add_adapter,
    add_initial_state,
    block_linears,
    initial_adapter_weights,
    is_state_tensor,
)
from infctx.model.building import empty_model, matrices
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec
from infctx.ops.quantized import require_bitsandbytes
from infctx.training.flops import TokenFlops
from infctx.training.hardware import StrategyTraits
from infctx.training.optimizer import check_optimizer, optimizer_class
from infctx.weights.adapters import Adapter, check_fit, method_in, read_adapter
from infctx.weights.fingerprint import Fingerprint, fingerprint
from infctx.weights.lazy import Weights
from infctx.weights.load import check_state_base, read_state
from infctx.weights.read import CHECKPOINT_KEY, find_model, fingerprint_of, read_file, read_weights
from infctx.weights.tensor_files import loading

_NO_ADAPTER = {"lora_r": 0, "lora_alpha": 0.0}  # Every stored record has these keys.

# Graphs with and without gradients, resets and a first value, and for axes of length 1, which torch specializes.
_COMPILED_VARIANTS = 64


class Tuning:
    """Changes an empty model as the options say, and keeps what a checkpoint must record of that."""

    def __init__(self, model: RWKV, options: ModelOptions, base: Fingerprint) -> None:
        self.model, self.options = model, options
        self.method = method_in(vars(options))
        self.leaves_out_base = bool(self.method or options.load_adapter or options.tunes_state)
        """Whether checkpoints hold only what is tuned, and so need the base model."""
        self.given: dict[str, Tensor] = {}
        """The tensors from `load_adapter` and `load_state`."""
        self._base_names = set(model.state_dict())
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        if options.quantization and options.load_model:  # A model without a file is only planned for.
            require_bitsandbytes()
        if self.leaves_out_base:
            if options.load_model:
                _require_model_file(options.load_model)
            self._add_adapters(_trainable_adapter(options.load_adapter) if options.load_adapter else None, base)
        self._kept = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._freeze()
        sizes |= {name: parameter.numel() for name, parameter in model.named_parameters()}  # Quantized ones stay.
        self.trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.frozen = sum(sizes.values()) - self.trainable
        self.shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if self.saves(name)}
        """The tensors that this run's checkpoints hold."""
        if self.trainable == 0:
            raise UserError("model.freeze_layers and model.freeze_patterns leave nothing to train. Freeze less.")

    def saves(self, name: str) -> bool:
        return not self.leaves_out_base or name in self._kept

    def record(self) -> dict[str, object] | None:
        """Return the settings that checkpoints record, or None if they hold the whole model."""
        if not self.leaves_out_base:
            return None
        adapter = self.method.options() if self.method else {}
        return _NO_ADAPTER | adapter | {"quantization": self.options.quantization}

    def starting_weights(self, seed: int) -> Weights:
        """Return the weights that the model's file lacks or that a given file replaces. They are equal on all ranks."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes.items() if name not in self._base_names}
        return Weights(weights | initial_adapter_weights(self.model, torch.Generator().manual_seed(seed)) | self.given)

    def _add_adapters(self, adapter: Adapter | None, base: Fingerprint) -> None:
        model, options = self.model, self.options
        linears, names = dict(block_linears(model)), [name for name, _ in model.named_parameters()]
        targets = _matching(linears, options.lora_target_modules, "lora_target_modules", "linear layer of the blocks")
        whole = _matching(names, options.lora_modules_to_save, "lora_modules_to_save")
        if adapter:
            self._check_adapter(adapter, targets)
            self.method, self.given = adapter.method, dict(adapter.tensors)
            targets, whole = set(adapter.targets), whole | set(adapter.whole_tensors)
        elif self.method and not targets:
            targets = {name for name in linears if f"{name}.weight" not in whole}
        if both := sorted(name for name in targets if f"{name}.weight" in whole):
            raise UserError(f"{both[0]} is in model.lora_target_modules and in model.lora_modules_to_save. Pick one.")

        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in whole)
        for name, layer in linears.items():
            if options.quantization and f"{name}.weight" not in whole:
                model.set_submodule(name, QuantizedLinear(layer, options.quantization))
            if self.method and name in targets:
                with torch.device("meta"):
                    add_adapter(model, name, self.method, options.lora_dropout)
        if options.tunes_state:
            self._tune_state()
        if adapter:
            shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
            _, others = adapter.method.split(shapes)
            expected = {name: shapes[name] for name in shapes if name not in others or name in adapter.tensors}
            check_fit(adapter.tensors, expected, what := f"The adapter {options.load_adapter!r}")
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
        if self.method and self.method.NAME != adapter.method.NAME:
            raise UserError(
                f"model.{self.method.RANK_OPTION} turns {self.method.NAME} on, but the adapter "
                f"{options.load_adapter!r} is {adapter.method.NAME}. Set the key to 0."
            )
        if options.lora_alpha and "lora_alpha" not in adapter.method.options():
            raise UserError(f"model.lora_alpha is set, but {adapter.method.NAME} has no scale. Set the key to null.")
        settings = {key: (getattr(options, key), theirs) for key, theirs in adapter.method.options().items()}
        settings["lora_target_modules"] = sorted(targets), sorted(adapter.targets)
        for key, (own, theirs) in settings.items():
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
        methods = [str(self.method)] if self.method else []
        if self.leaves_out_base and any(map(is_state_tensor, self._kept)):
            lr = self.options.state_lr
            methods.append(f"the initial state (with its own learning rate, {lr:g})" if lr else "the initial state")
        stored = f" (the blocks' matrices in {self.options.quantization})" if self.options.quantization else ""
        counts = f"{self.trainable:,} trainable, {self.frozen:,} frozen{stored}"
        return f"{counts}: {' and '.join(methods)}" if methods else counts


def _trainable_adapter(path: str) -> Adapter:
    """Read an adapter, and refuse one that can only be merged."""
    adapter = read_adapter(path)
    reason = (
        "was trained on a Hugging Face or fla model" if adapter.has_hf_names else adapter.method.why_not_trainable()
    )
    if not reason and (outside := [name for name in adapter.targets if not name.startswith("blocks.")]):
        reason = f"has {adapter.method.NAME} on {' and '.join(outside)}"
    if reason:
        raise UserError(
            f"The adapter {path!r} {reason}, so infctx can merge it, but not train it further. Run\n"
            f"  infctx export {shlex.quote(path)} merged.pth --base MODEL\n"
            f"and give merged.pth as model.load_model, with model.{adapter.method.RANK_OPTION} in the place of "
            "model.load_adapter."
        )
    return replace(adapter, method=adapter.method.for_training())


def _require_model_file(path: str) -> None:
    if CHECKPOINT_KEY in read_file(file := find_model(path), tensors=False):
        raise UserError(
            "The checkpoints of adapters and state tuning need model.load_model to stay as it is, and this one is a "
            f"checkpoint, which its run may replace. Make a model file of it, and name that:\n"
            f"  infctx export {shlex.quote(str(file))} base.pth fp32"
        )


def _matching(names: Iterable[str], patterns: list[str], key: str, kind: str = "part of the model") -> set[str]:
    """Return the matching names. Patterns match whole parts between dots: `blocks.1` does not match `blocks.10`."""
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


class StartingModel:
    """Opens `model.load_model`, checks it against the options, and adds the adapters that they ask for."""

    def __init__(self, options: ModelOptions, strategy: StrategyTraits, spec: ModelSpec | None = None) -> None:
        """A `spec` stands in for a file in bf16, in a run that is only planned."""
        settings = {key: getattr(options, key) for key in ("wkv_backend", "fused_kernels", "dropout")}
        if spec:
            with torch.device("meta"):
                self.model = RWKV(spec, **settings)
            self.weights = Weights({name: tensor.bfloat16() for name, tensor in self.model.state_dict().items()})
            path, self.path, self.fingerprint = "--size", "", Fingerprint("", "")
        elif path := options.load_model or "":
            self.weights = read_weights(file := find_model(path, announce=True))
            with loading(file):
                self.model = empty_model(self.weights, **settings)
            self.path, self.fingerprint = str(file.resolve()), fingerprint_of(file)
        else:
            raise UserError("model.load_model is not set. Name a .pth file; `infctx init` makes an untrained one.")
        self.stored_bytes = sum(piece.nbytes for stored in self.weights.stored.values() for piece in stored.pieces)
        for key in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            configured, actual = getattr(options, key), getattr(self.model.spec, key)
            if configured not in (None, -1, actual):
                raise UserError(
                    f"model.{key} is {configured}, but {path!r} has {actual}. "
                    "Remove the key, or load the model that you meant."
                )
        self.tuning = Tuning(self.model, options, self.fingerprint)
        self.optimizer_class = optimizer_class(options)
        check_optimizer(self.model, options, strategy)
        self.token_flops = TokenFlops.of(self.model)

        additions = filter(None, (options.load_adapter, options.load_state))
        self.addition_paths = [str(Path(addition).expanduser().resolve()) for addition in additions]
        """The adapter and the state that the config starts from."""
        self.additions_fingerprint = fingerprint(Weights(self.tuning.given)).full if self.tuning.given else ""

    def frozen_dtypes(self, compute_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the frozen parameters that can be held in 16 bits without changing the result, with their dtypes.

        A matrix takes the compute dtype, so that no matmul casts it again. If checkpoints hold it, it must keep its
        values, as the embedding must: those take the file's dtype, provided that it has 16 bits.
        """
        dtypes, stored = {}, self.weights.stored
        for name, parameter in (matrices(self.model) | {"emb.weight": self.model.emb.weight}).items():
            if parameter.requires_grad or compute_dtype.itemsize != 2:
                continue
            if not self.tuning.saves(name) and name != "emb.weight":
                dtypes[name] = compute_dtype
            elif name in stored and stored[name].dtype.itemsize == 2:
                dtypes[name] = stored[name].dtype
        return dtypes

    def take_weights(self, compute_dtype: torch.dtype) -> Weights:
        """Return the weights and drop our reference, so the mmap can close."""
        for name, dtype in self.frozen_dtypes(compute_dtype).items():
            parameter = self.model.get_parameter(name)
            parameter.data = parameter.data.to(dtype)
        weights, self.weights = self.weights, Weights({})
        return weights

    def compile_blocks(self) -> None:
        """Apply `torch.compile` to the blocks: once for all lengths, with the WKV kernels left as they are."""
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _COMPILED_VARIANTS)
        config.optimize_ddp = False  # It splits graphs to overlap a reduction that only a step's last pass has.
        # Disable duck shaping: if T == n_embd at first, dynamo ties the two.
        torch.fx.experimental._config.use_duck_shape = False
        for block in self.model.blocks:
            # Use torch's own random numbers, so that both passes over a segment get the same dropout masks.
            block.compile(dynamic=True, options={"fallback_random": True})
