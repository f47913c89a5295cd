"""Export a checkpoint, a model or an adapter as a model in any format, an adapter or a state file."""

import logging
import math
import os
import shlex
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.data.metadata import TokenizerMetadata
from infctx.errors import UserError
from infctx.files import remove_leftovers, writing
from infctx.model.adapters import is_state_tensor
from infctx.model.building import empty_model
from infctx.model.spec import ModelSpec, read_spec
from infctx.weights import adapters
from infctx.weights.export import DTYPES, FORMATS, Q8_0, generations
from infctx.weights.export.chat_template import with_template
from infctx.weights.export.model import ModelExport
from infctx.weights.lazy import Weights
from infctx.weights.load import base_fingerprint_of, interpret_file, interpreted, with_adapter
from infctx.weights.metadata import ModelMetadata, metadata_for, metadata_path, read_metadata, write_metadata
from infctx.weights.pretrained import weights_file
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint_of, read_file, read_weights, weights_in
from infctx.weights.sharded import is_sharded_checkpoint
from infctx.weights.targets import (
    ExportRecord,
    Inputs,
    Kind,
    check_file_target,
    input_at,
    is_on_hub,
    read_export_record,
    require_local,
)
from infctx.weights.tensor_files import is_zip, read_tensor_file
from infctx.weights.write import rounded, save_pth

log = logging.getLogger(__name__)

_ADAPTER_STATE = "the state of the adapter"


@dataclass(frozen=True)
class _Output:
    """What an export writes, and where."""

    path: Path
    format: str
    dtype: torch.dtype
    metadata: TokenizerMetadata | None
    record: ExportRecord
    inputs: Inputs
    force: bool
    is_quantized: bool = False

    def check_file(self, weights: Mapping[str, Tensor]) -> None:
        """Refuse a path whose file these weights may not replace."""
        format = FORMATS[self.format]
        has_default_name = self.path.name == format.default_name
        force = self.force or (format.suffix == ".pth" and _is_format_1_export(self.path, has_default_name, weights))
        check_file_target(self.path, self.inputs, format.suffix, self.record.kind, force)

    def state_beside(self) -> "_Output":
        """Return the output for a tuned state that goes with this one."""
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        format = FORMATS[self.format]
        stem = path.stem if format.suffix else path.name
        name = FORMATS["state"].default_name if path.name == format.default_name else f"{stem}-state.pth"
        record = replace(self.record, kind=Kind.STATE, beside=path.name)
        return replace(self, path=path.with_name(name), format="state", record=record)


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    dtype: str = "bf16",
    *,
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
    is_quantized = dtype == Q8_0
    format = _choose_format(format, output, "gguf" if is_quantized else "pth")
    if dtype not in DTYPES:
        raise UserError(f"Exporting as {dtype!r} is not supported; choose bf16 or fp32, or {Q8_0} for GGUF.")
    if is_quantized and format != "gguf":
        raise UserError(f"Only GGUF holds {Q8_0}, and this export is {format}. Name a .gguf file, or choose bf16.")
    is_whole_model, torch_dtype = FORMATS[format].module is not None, getattr(torch, DTYPES[dtype])
    if is_whole_model and ((directory := adapters.adapter_directory(checkpoint)) / adapters.CONFIG_FILE).is_file():
        if base is None:
            raise UserError(f"{str(directory)!r} is an adapter. Name the model to merge it into with --base.")
        source, target = find_file(base), _target(output, directory, format)
        metadata = _metadata(tokenizer, directory, source)
        metadata = with_template(metadata, template) if template else metadata
        adapter = adapters.read_adapter(directory)
        record = ExportRecord(base_fingerprint=adapter.base_fingerprint)
        inputs: Inputs = {source: "the input", adapters.tensor_file_of(directory): "the input"}
        weights = with_adapter(source, adapter, f"The adapter {str(directory)!r}")
        out = _Output(target, format, torch_dtype, metadata, record, inputs, force, is_quantized)
        if state := _written_state(replace(out, path=directory, format="adapter").state_beside()):
            log.info(f"The tuned state in {state} was exported with this adapter, and is part of the model.")
            weights, out = (
                weights | weights_in(read_file(state), state),
                replace(out, inputs={**inputs, state: _ADAPTER_STATE}),
            )
        _export_model(weights, source, out)
        return target

    source = find_file(checkpoint)
    content = read_file(source)
    run, saved = content.get(CHECKPOINT_KEY) or {}, weights_in(content, source)
    if not math.isfinite(run.get("validation_loss") or 0) and not force:
        raise UserError(
            f"The run of {str(source)!r} had diverged: its last validation loss was {run['validation_loss']}. "
            "Export an earlier checkpoint, or add --force."
        )
    home = Path() if is_on_hub(checkpoint) else source if is_sharded_checkpoint(source) else _parent(source)
    target = _target(output, home, format)
    # An adapter or a state can be exported without its base model, which alone tells the vocabulary's size.
    metadata = _metadata(tokenizer, source, base=base) if is_whole_model or tokenizer else read_metadata(source)
    metadata = with_template(metadata, template) if template else metadata
    needs_lora = bool(run.get("tuning")) and not _is_state(saved)
    needs_lora |= (read_export_record(source) or ExportRecord()).needs_lora
    kind = Kind.STATE if format == "state" else Kind.EXPORT
    record = ExportRecord(kind, base_fingerprint=base_fingerprint_of(source), needs_lora=needs_lora)
    out = _Output(
        target, format, torch_dtype, metadata, record, _inputs(source, run, base, target), force, is_quantized
    )
    if format == "adapter":
        _export_adapter(saved, run, out)
    elif format == "state":
        _write_state(_checked_state(saved, out), out)
        if needs_lora:
            log.info("This state belongs to weights that the run also changed. Without --format, both are exported.")
    else:
        weights = read_weights(source, base)
        if "blocks.0.att.r_k" in weights and _is_state(saved):
            raise UserError(
                "This run tuned only the state, which an RWKV-7 model file cannot hold. Add --format state."
            )
        _export_model(weights, source, out)
    if run:
        log.info(f"Exported step {content['global_step']:,} from {source}.")
        best = next(source.parent.glob("best-*.ckpt"), None) if source.name == "last.ckpt" else None
        if best and not best.stem.endswith(f"step={content['global_step']}"):
            log.warning(f"That is the run's last step, not its best. For the best, export {shlex.quote(str(best))}.")
    return target


def written_shapes(path: Path, format: str | None = None) -> dict[str, tuple[int, ...]]:
    """List the tensors in an export, under the names that they have there."""
    format = _choose_format(format, path)
    module = FORMATS[format].module
    if module and (own_reader := getattr(import_module(f"{__package__}.{module}"), f"{format}_shapes", None)):
        return own_reader(path)
    tensors = (
        adapters.read_adapter(path).tensors if format == "adapter" else read_tensor_file(weights_file(path) or path)
    )
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _choose_format(format: str | None, output: str | Path | None, default: str = "pth") -> str:
    if format not in (None, *FORMATS):
        raise UserError(f"There is no format {format!r}; choose from {', '.join(FORMATS)}.")
    if format is None and str(output) in FORMATS:
        raise UserError(f"{str(output)!r} is a format, and stands where the output's name goes. Add --format {output}.")
    require_local(output or "")
    suffix = Path(output).suffix if output and not _is_directory(output) else ""
    implied = next((name for name in FORMATS if suffix and FORMATS[name].suffix == suffix), None)
    if format and implied and FORMATS[format].suffix != suffix:
        wanted = f"a {FORMATS[format].suffix} file" if FORMATS[format].suffix else "a directory"
        raise UserError(f"--format {format} writes {wanted}, and {str(output)!r} is named like something else.")
    return format or implied or default


def _parent(path: Path) -> Path:
    return path.parent if path.name not in ("", "..") else path.resolve().parent


def _is_directory(output: str | Path) -> bool:
    return os.path.isdir(os.path.expanduser(output)) or str(output).endswith(("/", os.sep))


def _target(output: str | Path | None, home: Path, name: str) -> Path:
    format = FORMATS[name]
    target = Path(output).expanduser() if output else home
    return target / format.default_name if not output or (format.suffix and _is_directory(output)) else target


def _metadata(tokenizer: str | None, *files: Path, base: str | Path | None = None) -> TokenizerMetadata | None:
    """Return the tokenizer and template to record. `files` are an adapter, if there is one, and the model."""
    return metadata_for(ModelMetadata.read(interpret_file(files[-1], read_spec, base).vocab_size, *files), tokenizer)


def _inputs(source: Path, run: Mapping[str, Any], base: str | Path | None, target: Path) -> Inputs:
    """Return the files that the export must not replace."""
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


def _export_model(weights: Weights, source: Path, out: _Output) -> None:
    """Write a whole model, and any tuned state beside it."""
    model = interpreted(weights, lambda weights: empty_model(weights, out.dtype), source)
    spec, beside = model.spec, out.state_beside()
    if FORMATS[out.format].suffix:
        out.check_file(weights)
    _check_format_holds(out.format, spec)
    # The state of an adapter with the same name is in its place already.
    is_in_place = input_at(beside.path, out.inputs) == _ADAPTER_STATE
    state = _checked_state(weights, beside) if spec.has_initial_state and not is_in_place else None
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if spec.arch == "v7":  # RWKV-7 programs would ignore a state in the model's file.
        shapes = {name: shape for name, shape in shapes.items() if not is_state_tensor(name)}
    metadata = out.metadata or TokenizerMetadata()
    write = getattr(import_module(f"{__package__}.{FORMATS[out.format].module}"), f"write_{out.format}")
    remove_leftovers(out.path)
    settings = (metadata, out.record, out.inputs, out.force, out.is_quantized)
    write(ModelExport(out.path, out.dtype, spec, weights, shapes, *settings))
    write_metadata(out.metadata, out.path)
    if state:
        _write_state(state, beside)
    if spec.has_initial_state:
        command = shlex.join(["infctx", "generate", str(out.path), "--state", str(beside.path)])
        if spec.arch == "v7":
            log.info(f"An RWKV-7 file cannot hold the tuned state, so that is in {beside.path}. Use both:\n  {command}")
        else:
            log.info(f"The model includes the tuned state. For programs that do not read it there: {beside.path}.")
    elif source.resolve().with_suffix("") != out.path.resolve().with_suffix(""):  # Or it is the input's state too.
        _remove_stale_state(beside)


def _check_format_holds(format: str, spec: ModelSpec) -> None:
    if not (architectures := FORMATS[format].architectures):
        return
    if spec.arch not in architectures:
        others = [name for name in FORMATS if spec.arch in FORMATS[name].architectures]
        raise UserError(
            f"--format {format} holds {generations(architectures)}, and this model is RWKV-{spec.arch[1:]}. "
            f"Use --format {', '.join([*others, 'pth'])} or safetensors."
        )
    if spec.has_initial_state:
        raise UserError(
            f"This model has a tuned state, which --format {format} cannot hold, and without which it would answer "
            "otherwise. Use --format state, and --format pth for weights that the run also changed."
        )


def _export_adapter(saved: Weights, run: Mapping[str, Any], out: _Output) -> None:
    """Write an adapter, and any tuned state beside its directory."""
    target, tensor_file, beside = out.path, adapters.tensor_file_of(out.path), out.state_beside()
    if what := input_at(target, out.inputs) or input_at(tensor_file, out.inputs):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new directory.")
    if (method := adapters.method_in(run.get("tuning") or {})) is None:
        raise UserError("--format adapter needs a checkpoint of a run with model.lora_r or miss_r. Leave --format out.")
    if target.is_file() or weights_file(target):
        raise UserError(f"An adapter is a directory, and {str(target)!r} is something else. Name a new directory.")
    holds_adapter = tensor_file.exists() or (target / adapters.CONFIG_FILE).exists()
    if holds_adapter and not (out.force or adapters.adapter_record(tensor_file)):
        raise UserError(
            f"{str(target)!r} holds an adapter that is no earlier export. Name a new directory, or add --force."
        )
    tensors = {name: saved[name] for name in saved if not is_state_tensor(name)}
    _check_finite(tensors)
    state = _checked_state(saved, beside) if len(tensors) < len(saved) else None
    if bare := [name for name in method.split(tensors)[1] if not name.endswith((".weight", ".bias"))]:
        log.warning(f"Only infctx will read this adapter: peft saves whole layers, and {bare[0]} is none.")
    adapters.write_adapter(adapters.Adapter(method, tensors, run["base_fingerprint"]), target, out.dtype)
    write_metadata(out.metadata, target / adapters.TENSOR_FILE)
    if state:
        _write_state(state, beside)
        log.info(f"An adapter cannot hold the tuned state, so that is in {beside.path}. Use both.")
    else:
        _remove_stale_state(beside)


def _checked_state(weights: Mapping[str, Tensor], out: _Output) -> dict[str, Tensor]:
    """Return the state's tensors, once it is known that they can be written."""
    names = sorted(filter(is_state_tensor, weights), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("--format state needs a checkpoint of a run with model.state_tuning. Leave --format out.")
    state = {name: weights[name] for name in names}
    _check_finite(state)
    out.check_file(state)
    return state


def _write_state(state: Mapping[str, Tensor], out: _Output) -> None:
    save_pth({name: rounded(tensor, out.dtype) for name, tensor in state.items()}, out.path, out.record)
    write_metadata(out.metadata, out.path)


def _written_state(beside: _Output) -> Path | None:
    """Return the state file, if it was written together with the export that it lies beside."""
    record = read_export_record(beside.path)
    return beside.path if record and record.beside == beside.record.beside else None


def _remove_stale_state(beside: _Output) -> None:
    """Remove the state that was written together with the export that has just been replaced. Any other stays."""
    if _written_state(beside) and not input_at(beside.path, beside.inputs):
        with writing(beside.path):
            beside.path.unlink()
        write_metadata(None, beside.path)
        log.info(f"Removed {beside.path}, the tuned state of the export that was replaced.")


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    adapters.check_fit(tensors, {name: tensor.shape for name, tensor in tensors.items()}, "The checkpoint")


def _is_state(weights: Mapping[str, Tensor]) -> bool:
    return all(is_state_tensor(str(name)) for name in weights)


def _is_format_1_export(target: Path, has_default_name: bool, weights: Mapping[str, Tensor]) -> bool:
    """Recognize a .pth export of format 1, which has no export record, of the same kind as `weights`: model or state.

    An export of a checkpoint has its tokenizer metadata beside it. Any other counts only under the default name, or if
    it holds the very same weights.
    """
    if not is_zip(target) or read_export_record(target):
        return False
    try:
        with zipfile.ZipFile(target) as archive:
            archive.getinfo("archive/.format_version")  # Given a path, torch would have named the directory after it.
        old = read_tensor_file(target, verify=False)
        if not all(isinstance(tensor, Tensor) for tensor in old.values()) or _is_state(old) != _is_state(weights):
            return False
        if has_default_name or (metadata_path(target).is_file() and read_metadata(target)):
            return True
    except (UserError, KeyError, zipfile.BadZipFile):
        return False
    return old.keys() == weights.keys() and all(
        torch.equal(tensor.flatten(), weights[name].to(tensor.dtype).flatten()) for name, tensor in old.items()
    )
