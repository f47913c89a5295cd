"""From a checkpoint or a model to a model in any format, an adapter or a state file."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.building import from_weights
from infctx.model.spec import read_spec
from infctx.tokenizer import MODEL_VOCAB_SIZES, load_tokenizer, portable_name
from infctx.weights.adapters import (
    CONFIG_FILE,
    DOWN,
    STATE,
    TENSOR_FILE,
    UP,
    Adapter,
    check_fit,
    merged,
    read_adapter,
    write_adapter,
)
from infctx.weights.folders import is_checkpoint_folder
from infctx.weights.formats import writer
from infctx.weights.gguf_file import gguf_shapes
from infctx.weights.load import interpret_file
from infctx.weights.metadata import TokenizerMetadata, metadata_path, read_metadata, write_metadata
from infctx.weights.pretrained import weights_file
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint, read_file, read_weights, weights_in
from infctx.weights.targets import (
    SUFFIXES,
    Inputs,
    check_file_target,
    input_at,
    is_exported_gguf,
    is_on_hub,
    require_local,
)
from infctx.weights.tensor_files import read_tensor_file
from infctx.weights.write import save_atomically

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_DEFAULT_NAMES = {
    "pth": "rwkv_model.pth",
    "safetensors": "rwkv_model.safetensors",
    "hf": "rwkv_model_hf",
    "fla": "rwkv_model_fla",
    "gguf": "rwkv_model.gguf",
    "adapter": "adapter",
    "state": "rwkv_state.pth",
}
_LEAST_SURVIVING_SHARE = 0.9


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    dtype: str = "bf16",
    format: str | None = None,
    base: str | Path | None = None,
    tokenizer: str | None = None,
) -> Path:
    """Write the weights of a checkpoint or a model, by default beside or in it, and return the path.

    Without a `format`, the output's suffix decides. All but `adapter` and `state` are the whole model, with any LoRA
    merged in. `base` is the model that was fine-tuned, if it has moved. `tokenizer` replaces the recorded one.
    """
    format = _format(format, output)
    if (Path(checkpoint).expanduser() / CONFIG_FILE).is_file() and format not in ("adapter", "state"):
        return _merge_adapter(Path(checkpoint).expanduser(), output, _DTYPES[dtype], format, base, tokenizer)
    source = find_file(checkpoint)
    content = read_file(source)
    record, saved = content.get(CHECKPOINT_KEY) or {}, weights_in(content, source)
    place = Path() if is_on_hub(checkpoint) else source if is_checkpoint_folder(source) else _parent(source)
    target = _target(output, place, format)
    start = find_file(base).resolve() if base else Path(record["base_model"]) if record else None
    inputs: dict[str | Path, str] = dict.fromkeys(record.get("other_inputs", []), "what the run started from")
    if start and start.exists():
        inputs[start] = "the model that the run started from"
    if record and target.is_file() and _weights_if_unchanged(target, record["base_fingerprint"]):  # It has moved.
        inputs[target] = "the model that the run started from"
    inputs[source] = "the input"
    usage = _usage(source, tokenizer)
    if format == "adapter":
        _export_adapter(saved, record, target, _DTYPES[dtype], inputs)
    elif format == "state":
        _export_state(saved, target, _DTYPES[dtype], inputs)
    else:
        write = writer(format, interpret_file(source, read_spec, base), _DTYPES[dtype], usage, target, inputs)
        model = interpret_file(source, partial(from_weights, dtype=_DTYPES[dtype]), base)
        write(_as_model_file(model.state_dict(), model.spec.arch, saved))
    write_metadata(usage, target / TENSOR_FILE if format == "adapter" else target)
    if record and start:
        log.info(f"Exported step {content['global_step']:,} from {source}.")
        is_rounded = dtype == "bf16" and format not in ("adapter", "state")
        if is_rounded and (before := _weights_if_unchanged(start, record["base_fingerprint"])):
            _warn_if_rounded_away(before, read_weights(source, base))
    return target


def written_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The tensors in an export, under the names that they have there."""
    if (path / CONFIG_FILE).is_file():
        tensors = read_adapter(path).tensors
    elif is_exported_gguf(path):
        return gguf_shapes(path)
    else:
        tensors = read_tensor_file(weights_file(path) or path)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _format(format: str | None, output: str | Path | None) -> str:
    if format not in (None, *_DEFAULT_NAMES):
        raise UserError(f"There is no format {format!r}; choose from {', '.join(_DEFAULT_NAMES)}.")
    if format is None and str(output) in _DEFAULT_NAMES:
        raise UserError(f"{str(output)!r} is a format, and stands where the output's name goes. Add --format {output}.")
    require_local(output or "")
    suffix = Path(output).suffix if output and not _is_folder(output) else ""
    implied = next((name for name in SUFFIXES if SUFFIXES[name] == suffix), None)
    if format and implied and SUFFIXES.get(format) != suffix:
        wanted = f"a {SUFFIXES[format]} file" if format in SUFFIXES else "a folder"
        raise UserError(f"--format {format} writes {wanted}, and {str(output)!r} is named like something else.")
    return format or implied or "pth"


def _parent(path: Path) -> Path:
    return path.parent if path.name not in ("", "..") else path.resolve().parent


def _is_folder(output: str | Path) -> bool:
    return os.path.isdir(os.path.expanduser(output)) or str(output).endswith(("/", os.sep))


def _target(output: str | Path | None, folder: Path, format: str) -> Path:
    target = Path(output).expanduser() if output else folder
    return target / _DEFAULT_NAMES[format] if not output or (format in SUFFIXES and _is_folder(output)) else target


def _usage(source: Path, tokenizer: str | None) -> TokenizerMetadata | None:
    usage = read_metadata(source)
    if not tokenizer:
        return usage
    tokenizer, usage = portable_name(tokenizer), usage or TokenizerMetadata()
    # The run's settings hold for its tokenizer at a new path too, but not for another kind.
    kinds = {name if name in MODEL_VOCAB_SIZES else None for name in (tokenizer, usage.tokenizer)}
    settings = usage.tokenizer_settings if len(kinds) == 1 else {}
    identity = load_tokenizer(tokenizer, **settings).identity
    if usage.tokenizer_identity not in ("", identity):
        log.warning(f"The tokenizer {tokenizer!r} is NOT the one that training used, which was {usage.tokenizer!r}.")
    return replace(usage, tokenizer=tokenizer, tokenizer_settings=settings, tokenizer_identity=identity)


def _merge_adapter(
    folder: Path,
    output: str | Path | None,
    dtype: torch.dtype,
    format: str,
    base: str | Path | None,
    tokenizer: str | None,
) -> Path:
    if base is None:
        raise UserError(f"{str(folder)!r} is an adapter. Name the model to merge it into with --base.")
    adapter, source, what = read_adapter(folder), find_file(base), f"The adapter {str(folder)!r}"
    weights, target = read_weights(source), _target(output, folder, format)
    usage = _usage(folder / TENSOR_FILE if metadata_path(folder / TENSOR_FILE).is_file() else source, tokenizer)
    inputs: Inputs = {source: "the input", folder / TENSOR_FILE: "the input"}
    write = writer(format, interpret_file(source, read_spec), dtype, usage, target, inputs)
    places = {name: weights.stored[name].shape for name in adapter.whole_tensors if name in weights}
    for layer in (layer for layer in adapter.targets if f"{layer}.weight" in weights):
        shape = weights.stored[f"{layer}.weight"].shape
        places |= {layer + DOWN: (adapter.rank, shape[-1]), layer + UP: (shape[0], adapter.rank)}
    check_fit(adapter.tensors, places, what)
    if adapter.base_fingerprint not in (None, fingerprint(weights)):
        log.warning(f"{what} was trained on ANOTHER model than {str(base)!r}.")
    tuned = merged(weights, weights_in(dict(adapter.tensors), folder), adapter.alpha / adapter.rank)
    write(dict(from_weights(tuned, dtype).state_dict()))
    write_metadata(usage, target)
    if dtype == torch.bfloat16:
        _warn_if_rounded_away(weights, tuned)
    return target


def _as_model_file(weights: dict[str, Tensor], arch: str, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not any(name.endswith(STATE) for name in weights):
        return dict(weights)
    if arch != "v7":
        log.warning("The file includes the tuned state. The rwkv package reads that; others need --format state.")
        return dict(weights)
    if all(name.endswith(STATE) for name in saved):
        raise UserError("This run tuned only the state, which an RWKV-7 model file cannot hold. Add --format state.")
    log.warning("The tuned state is NOT in this file, as RWKV-7 programs would ignore it. Also export --format state.")
    return {name: tensor for name, tensor in weights.items() if not name.endswith(STATE)}


def _export_state(saved: Mapping[str, Tensor], target: Path, dtype: torch.dtype, inputs: Inputs) -> None:
    check_file_target(target, inputs)
    names = sorted((name for name in saved if name.endswith(STATE)), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("--format state needs a checkpoint of a run with model.state_tuning. Leave --format out.")
    if target.is_file() and not all(name.endswith(STATE) for name in read_file(target)):
        raise UserError(f"Exporting to {str(target)!r} would replace a model with a state. Name a new .pth file.")
    if len(names) < len(saved):
        log.warning("This state belongs to weights that the run also changed. Export those too, without --format.")
    save_atomically({name: saved[name].to(dtype, copy=True) for name in names}, target)


def _export_adapter(
    saved: Mapping[str, Tensor], record: dict[str, Any], target: Path, dtype: torch.dtype, inputs: Inputs
) -> None:
    if what := input_at(target, inputs) or input_at(target / TENSOR_FILE, inputs):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new folder.")
    if not any(name.endswith(DOWN) for name in saved):
        raise UserError("--format adapter needs a checkpoint of a run with model.lora_r. Leave --format out.")
    if target.is_file() or weights_file(target) or (target / TENSOR_FILE).exists() != (target / CONFIG_FILE).exists():
        raise UserError(f"An adapter is a folder, and {str(target)!r} is something else. Name a new folder.")
    if (target / TENSOR_FILE).exists() and not _is_exported_adapter(target):
        raise UserError(f"{str(target)!r} holds an adapter that is no earlier export. Name a new folder.")
    tensors = {name: saved[name] for name in saved if not name.endswith(STATE)}
    if len(tensors) < len(saved):
        log.warning("The tuned state is NOT in the adapter. Also export --format state.")
    if bare := [name for name in tensors if not name.endswith((".weight", ".bias"))]:
        log.warning(f"Only infctx will read this adapter: peft saves whole layers, and {bare[0]} is none.")
    adapter = Adapter(record["tuning"]["lora_r"], record["tuning"]["lora_alpha"], tensors, record["base_fingerprint"])
    write_adapter(adapter, target, dtype)


def _is_exported_adapter(folder: Path) -> bool:
    try:
        return read_adapter(folder).base_fingerprint is not None
    except UserError:
        return False


def _weights_if_unchanged(path: Path, expected_fingerprint: str) -> Mapping[str, Tensor] | None:
    try:
        weights = read_weights(find_file(path))
    except UserError:
        return None
    return weights if fingerprint(weights) == expected_fingerprint else None


def _warn_if_rounded_away(start: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    """A short fine-tune of a bf16 model moves most weights by less than bf16 can tell apart."""
    surviving = whole = 0.0
    for key in trained.keys() & start.keys():
        weight = trained[key]
        before = start[key].reshape(weight.shape).float()
        change = weight.float() - before
        surviving += (change * (weight.bfloat16().float() - before)).sum().item()
        whole += change.square().sum().item()
    if surviving < _LEAST_SURVIVING_SHARE * whole:
        log.warning(
            f"Rounding to bf16 kept only {surviving / whole:.0%} of what this run changed: its updates are that small. "
            "To keep it all, add fp32 to this command and run the model in fp32, or train longer or at a higher rate."
        )
