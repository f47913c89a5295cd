"""From a checkpoint, a model or an adapter to a model in any format, an adapter or a state file."""

import logging
import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.building import empty_model
from infctx.model.spec import read_spec
from infctx.weights.adapters import (
    CONFIG_FILE,
    DOWN,
    STATE,
    TENSOR_FILE,
    Adapter,
    adapter_folder,
    adapter_record,
    check_fit,
    read_adapter,
    tensor_file_of,
    write_adapter,
)
from infctx.weights.export.chat_template import with_template
from infctx.weights.export.format_1 import is_format_1_export
from infctx.weights.export.formats import writer
from infctx.weights.export.gguf import gguf_shapes
from infctx.weights.export_record import ExportRecord, Kind, is_exported_gguf, read_export_record
from infctx.weights.lazy import Weights
from infctx.weights.load import base_fingerprint_of, interpret_file, interpreted, with_adapter
from infctx.weights.metadata import (
    ModelMetadata,
    TokenizerMetadata,
    metadata_for,
    read_metadata,
    write_metadata,
)
from infctx.weights.pretrained import weights_file
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint_of, read_file, read_weights, weights_in
from infctx.weights.rounding import rounded
from infctx.weights.sharded import is_checkpoint_folder
from infctx.weights.staging import remove_leftovers
from infctx.weights.targets import SUFFIXES, Inputs, check_file_target, input_at, is_on_hub, require_local
from infctx.weights.tensor_files import read_tensor_file
from infctx.weights.write import save_pth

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


@dataclass(frozen=True)
class _Output:
    """What an export writes, and where."""

    path: Path
    format: str
    dtype: torch.dtype
    inputs: Inputs
    force: bool

    def may_replace(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether a file without an export record may be replaced by these weights."""
        has_default_name = self.path.name == _DEFAULT_NAMES[self.format]
        is_pth = SUFFIXES.get(self.format) == ".pth"
        return self.force or (is_pth and is_format_1_export(self.path, has_default_name, weights))

    def state_beside(self) -> "_Output":
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        stem = path.stem if self.format in SUFFIXES else path.name
        name = _DEFAULT_NAMES["state"] if path.name == _DEFAULT_NAMES[self.format] else f"{stem}-state.pth"
        return replace(self, path=path.with_name(name), format="state")


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    dtype: str = "bf16",
    format: str | None = None,
    base: str | Path | None = None,
    tokenizer: str | None = None,
    force: bool = False,
    template: str | None = None,
) -> Path:
    """Write the weights of a checkpoint or a model, by default beside or in it, and return the path.

    Without a `format`, the output's suffix decides. All but `adapter` and `state` are the whole model, with any LoRA
    merged in. `base` is the model that was fine-tuned, if it has moved. `tokenizer` and `template` replace the
    recorded ones. With `force`, the output replaces a model that is no earlier export.
    """
    format = _format(format, output)
    if ((folder := adapter_folder(checkpoint)) / CONFIG_FILE).is_file() and format not in ("adapter", "state"):
        if base is None:
            raise UserError(f"{str(folder)!r} is an adapter. Name the model to merge it into with --base.")
        inputs: Inputs = dict.fromkeys((source := find_file(base), tensor_file_of(folder)), "the input")
        out = _Output(_target(output, folder, format), format, _DTYPES[dtype], inputs, force)
        usage = _usage(tokenizer, folder, source)
        usage = with_template(usage, template) if template else usage
        weights = with_adapter(source, adapter := read_adapter(folder), f"The adapter {str(folder)!r}")
        _export_model(weights, source, out, usage, ExportRecord(base_fingerprint=adapter.base_fingerprint))
        return out.path
    source = find_file(checkpoint)
    content = read_file(source)
    run, saved = content.get(CHECKPOINT_KEY) or {}, weights_in(content, source)
    if not math.isfinite(run.get("validation_loss") or 0) and not force:
        raise UserError(
            f"The run of {str(source)!r} had diverged: its last validation loss was {run['validation_loss']}. "
            "Export an earlier checkpoint, or add --force."
        )
    place = Path() if is_on_hub(checkpoint) else source if is_checkpoint_folder(source) else _parent(source)
    target = _target(output, place, format)
    out = _Output(target, format, _DTYPES[dtype], _inputs(source, run, base, target), force)
    # An adapter or a state can be exported without its base, which alone tells the vocabulary's size.
    is_part = format in ("adapter", "state") and not tokenizer
    usage = read_metadata(source) if is_part else _usage(tokenizer, source, base=base)
    usage = with_template(usage, template) if template else usage
    needs_lora = bool(run.get("tuning")) and not all(name.endswith(STATE) for name in saved)
    needs_lora |= (read_export_record(source) or ExportRecord()).needs_lora
    record = ExportRecord(base_fingerprint=base_fingerprint_of(source), needs_lora=needs_lora)
    if format == "adapter":
        _export_adapter(saved, run, out, usage, record)
    elif format == "state":
        _write_state(_checked_state(saved, out), out, usage, record)
        if needs_lora:
            log.info("This state belongs to weights that the run also changed. Without --format, both are exported.")
    else:
        weights = read_weights(source, base)
        if "blocks.0.att.r_k" in weights and all(name.endswith(STATE) for name in saved):
            raise UserError(
                "This run tuned only the state, which an RWKV-7 model file cannot hold. Add --format state."
            )
        _export_model(weights, source, out, usage, record)
    if run:
        log.info(f"Exported step {content['global_step']:,} from {source}.")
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


def _usage(tokenizer: str | None, *files: Path, base: str | Path | None = None) -> TokenizerMetadata | None:
    """`files` are an adapter, if there is one, and the model."""
    return metadata_for(ModelMetadata.read(interpret_file(files[-1], read_spec, base).vocab_size, *files), tokenizer)


def _inputs(source: Path, run: Mapping[str, Any], base: str | Path | None, target: Path) -> Inputs:
    inputs: dict[str | Path, str] = dict.fromkeys(run.get("other_inputs", []), "what the run started from")
    start = find_file(base).resolve() if base else Path(run["base_model"]) if run else None
    if start and start.exists():
        inputs[start] = "the model that the run started from"
    started_as = run.get("base_fingerprint")
    if started_as and target.is_file() and not _is_model(start, started_as) and _is_model(target, started_as):
        inputs[target] = "the model that the run started from"  # It has moved there.
    return inputs | {source: "the input"}


def _is_model(path: Path | None, fingerprint: str) -> bool:
    try:
        return path is not None and fingerprint_of(path).matches(fingerprint)
    except UserError:
        return False


def _export_model(
    weights: Weights, source: Path, out: _Output, usage: TokenizerMetadata | None, record: ExportRecord
) -> None:
    """Write a whole model, and any tuned state beside it."""
    model = interpreted(weights, lambda weights: empty_model(weights, out.dtype), source)
    spec = model.spec
    write = writer(out.format, spec, out.dtype, usage, out.path, out.inputs, out.may_replace(weights))
    state = _checked_state(weights, out.state_beside()) if spec.has_initial_state else None
    tensors = {}
    for name, place in model.state_dict().items():
        if name.endswith(STATE) and spec.arch == "v7":  # RWKV-7 programs would ignore it there.
            continue
        stays_fp32 = out.format == "gguf" and not (name.endswith(".weight") and place.dim() == 2)
        tensors[name] = rounded(weights[name].reshape(place.shape), torch.float32 if stays_fp32 else out.dtype)
    remove_leftovers(out.path)
    write(tensors, record)
    write_metadata(usage, out.path)
    if state:
        _write_state(state, beside := out.state_beside(), usage, record)
        command = shlex.join(["infctx", "generate", str(out.path), "--state", str(beside.path)])
        if spec.arch == "v7":
            log.info(f"An RWKV-7 file cannot hold the tuned state, so that is in {beside.path}. Use both:\n  {command}")
        else:
            log.info(f"The model includes the tuned state. For programs that do not read it there: {beside.path}.")


def _checked_state(weights: Mapping[str, Tensor], out: _Output) -> dict[str, Tensor]:
    """Return the state's tensors, once it is known that they can be written."""
    names = sorted((name for name in weights if name.endswith(STATE)), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("--format state needs a checkpoint of a run with model.state_tuning. Leave --format out.")
    state = {name: weights[name] for name in names}
    _check_finite(state)
    check_file_target(out.path, out.inputs, kind=Kind.STATE, force=out.may_replace(state))
    return state


def _write_state(
    state: Mapping[str, Tensor], out: _Output, usage: TokenizerMetadata | None, record: ExportRecord
) -> None:
    tensors = {name: rounded(tensor, out.dtype) for name, tensor in state.items()}
    save_pth(tensors, out.path, replace(record, kind=Kind.STATE))
    write_metadata(usage, out.path)


def _export_adapter(
    saved: Weights, run: Mapping[str, Any], out: _Output, usage: TokenizerMetadata | None, record: ExportRecord
) -> None:
    """Write an adapter, and any tuned state beside its folder."""
    target, tensor_file = out.path, tensor_file_of(out.path)
    if what := input_at(target, out.inputs) or input_at(tensor_file, out.inputs):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new folder.")
    if not any(name.endswith(DOWN) for name in saved):
        raise UserError("--format adapter needs a checkpoint of a run with model.lora_r. Leave --format out.")
    if target.is_file() or weights_file(target):
        raise UserError(f"An adapter is a folder, and {str(target)!r} is something else. Name a new folder.")
    if (tensor_file.exists() or (target / CONFIG_FILE).exists()) and not (out.force or adapter_record(tensor_file)):
        raise UserError(
            f"{str(target)!r} holds an adapter that is no earlier export. Name a new folder, or add --force."
        )
    tensors = {name: saved[name] for name in saved if not name.endswith(STATE)}
    _check_finite(tensors)
    state = _checked_state(saved, out.state_beside()) if len(tensors) < len(saved) else None
    if bare := [name for name in tensors if not name.endswith((".weight", ".bias"))]:
        log.warning(f"Only infctx will read this adapter: peft saves whole layers, and {bare[0]} is none.")
    adapter = Adapter(run["tuning"]["lora_r"], run["tuning"]["lora_alpha"], tensors, run["base_fingerprint"])
    write_adapter(adapter, target, out.dtype)
    write_metadata(usage, target / TENSOR_FILE)
    if state:
        _write_state(state, beside := out.state_beside(), usage, record)
        log.info(f"An adapter cannot hold the tuned state, so that is in {beside.path}. Use both.")


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    check_fit(tensors, {name: tensor.shape for name, tensor in tensors.items()}, "The checkpoint")
