"""From a checkpoint to a model file, an adapter or a state file."""

import logging
import os
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.building import from_weights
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
from infctx.weights.load import interpret_file
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint, read_file, read_weights, weights_in
from infctx.weights.write import save_atomically, save_model

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_DEFAULT_NAMES = {"pth": "rwkv_model.pth", "adapter": "adapter", "state": "rwkv_state.pth"}
_LEAST_SURVIVING_SHARE = 0.9


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    dtype: str = "bf16",
    format: str = "pth",
    base: str | Path | None = None,
) -> Path:
    """Write a checkpoint's weights, by default beside or in it, and return the path.

    `pth` is the whole model, with any LoRA merged in. `base` is the model that was fine-tuned, if it has moved.
    """
    if (Path(checkpoint).expanduser() / CONFIG_FILE).is_file() and format == "pth":
        return _merge_adapter(Path(checkpoint).expanduser(), output, _DTYPES[dtype], base)
    source = find_file(checkpoint)
    content = read_file(source)
    record = content.get(CHECKPOINT_KEY) or {}
    target = _target(output, source if source.is_dir() else source.parent, format)
    start = find_file(base).resolve() if base else Path(record["base_model"]) if record else None
    saved = weights_in(content, source)
    if any(Path(path) in (target.resolve(), target.resolve() / TENSOR_FILE) for path in record.get("other_inputs", [])):
        raise UserError(f"Exporting to {str(target)!r} would replace what the run started from. Name a new path.")
    if format == "adapter":
        _export_adapter(saved, record, target, _DTYPES[dtype])
    elif format == "state":
        _check_target(target, source, start)
        _export_state(saved, target, _DTYPES[dtype])
    else:
        _check_target(target, source, start)
        model = interpret_file(source, partial(from_weights, dtype=_DTYPES[dtype]), base)
        save_atomically(_as_model_file(model.state_dict(), model.spec.arch, saved), target)
    if record and start:
        log.info(f"Exported step {content['global_step']:,} from {source}.")
        if (format, dtype) == ("pth", "bf16") and (before := _weights_if_unchanged(start, record["base_fingerprint"])):
            _warn_if_rounded_away(before, read_weights(source, base))
    return target


def _merge_adapter(folder: Path, output: str | Path | None, dtype: torch.dtype, base: str | Path | None) -> Path:
    if base is None:
        raise UserError(f"{str(folder)!r} is an adapter. Name the model to merge it into with --base.")
    adapter, source, what = read_adapter(folder), find_file(base), f"The adapter {str(folder)!r}"
    weights, target = read_weights(source), _target(output, folder, "pth")
    _check_target(target, source, None)
    places = {name: weights.stored[name].shape for name in adapter.whole_tensors if name in weights}
    for layer in (layer for layer in adapter.targets if f"{layer}.weight" in weights):
        outputs, inputs = weights.stored[f"{layer}.weight"].shape[0], weights.stored[f"{layer}.weight"].shape[-1]
        places |= {layer + DOWN: (adapter.rank, inputs), layer + UP: (outputs, adapter.rank)}
    check_fit(adapter.tensors, places, what)
    if adapter.base_fingerprint not in (None, fingerprint(weights)):
        log.warning(f"{what} was trained on ANOTHER model than {str(base)!r}.")
    tuned = weights_in(dict(adapter.tensors), folder)
    save_model(from_weights(merged(weights, tuned, adapter.alpha / adapter.rank), dtype), target, dtype)
    return target


def _target(output: str | Path | None, folder: Path, format: str) -> Path:
    target = Path(output).expanduser() if output else folder
    is_place = not output or (format != "adapter" and (target.is_dir() or str(output).endswith(("/", os.sep))))
    return target / _DEFAULT_NAMES[format] if is_place else target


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


def _export_state(saved: Mapping[str, Tensor], target: Path, dtype: torch.dtype) -> None:
    names = sorted((name for name in saved if name.endswith(STATE)), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("--format state needs a checkpoint of a run with model.state_tuning. Leave --format out.")
    if target.is_file() and not all(name.endswith(STATE) for name in read_file(target)):
        raise UserError(f"Exporting to {str(target)!r} would replace a model with a state. Name a new .pth file.")
    if len(names) < len(saved):
        log.warning("This state belongs to weights that the run also changed. Export those too, without --format.")
    save_atomically({name: saved[name].to(dtype, copy=True) for name in names}, target)


def _export_adapter(saved: Mapping[str, Tensor], record: dict[str, Any], target: Path, dtype: torch.dtype) -> None:
    if not any(name.endswith(DOWN) for name in saved):
        raise UserError("--format adapter needs a checkpoint of a run with model.lora_r. Leave --format out.")
    if target.is_file() or (target / TENSOR_FILE).exists() != (target / CONFIG_FILE).exists():
        raise UserError(f"An adapter is a folder, and {str(target)!r} is something else. Name a new folder.")
    tensors = {name: saved[name] for name in saved if not name.endswith(STATE)}
    if len(tensors) < len(saved):
        log.warning("The tuned state is NOT in the adapter. Also export --format state.")
    if bare := [name for name in tensors if not name.endswith((".weight", ".bias"))]:
        log.warning(f"Only infctx will read this adapter: peft saves whole layers, and {bare[0]} is none.")
    adapter = Adapter(record["tuning"]["lora_r"], record["tuning"]["lora_alpha"], tensors, record["base_fingerprint"])
    write_adapter(adapter, target, dtype)


def _check_target(target: Path, source: Path, base: Path | None) -> None:
    """An earlier export may be replaced, but nothing that could not be made again."""
    if target.resolve() == source.resolve() or target.suffix == ".ckpt":
        what = "a checkpoint or the input"
    elif target.exists() and target.resolve() == base:
        what = "the model that the run started from"
    elif target.exists() and target.suffix != ".pth" and not zipfile.is_zipfile(target):
        what = "a file that is no model"
    else:
        return
    raise UserError(f"Exporting to {str(target)!r} could replace {what}. Name a new .pth file.")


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
