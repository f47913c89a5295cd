"""Export a checkpoint, a model or an adapter as a model in any format, an adapter or a state file."""

import logging
import math
import os
import shlex
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from infctx.config.load import Config, ConfigSource, applying
from infctx.errors import UserError
from infctx.files import remove_leftovers, writing
from infctx.model.adapters import is_state_tensor
from infctx.model.building import empty_model
from infctx.weights import adapters
from infctx.weights.export import DTYPES, FORMATS, Q8_0, generations
from infctx.weights.export.model import Export, ModelExport, with_template
from infctx.weights.hub import is_on_hub, weights_file
from infctx.weights.lazy import Weights
from infctx.weights.load import ModelFiles, load_spec, origin_of
from infctx.weights.metadata import ModelMetadata, metadata_for, metadata_path, read_metadata, write_metadata
from infctx.weights.read import CHECKPOINT_KEY, find_model, fingerprint_of, read_file, run_record, weights_in
from infctx.weights.sharded import is_sharded_checkpoint
from infctx.weights.tensor_files import loading, read_tensor_file
from infctx.weights.write import (
    ExportRecord,
    check_file_target,
    input_at,
    read_export_record,
    require_local,
    rounded,
    save_pth,
)

log = logging.getLogger(__name__)


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    *,
    dtype: str = "bf16",
    format: str | None = None,
    base: str | Path | None = None,
    tokenizer: str | None = None,
    template: str | None = None,
    force: bool = False,
    config: ConfigSource | Config = (),
) -> Path:
    """Write a checkpoint or a model in the format that `format` or the output's suffix names, and return the path.

    The arguments are those of `infctx export`. Only `log_level` and `allow_mismatch` are taken from the config.
    """
    with applying(config, data_only=True):
        files, format = ModelFiles(checkpoint, base), _choose_format(format, output, dtype)
        is_whole_model, directory = bool(FORMATS[format].module), adapters.adapter_file(checkpoint).parent
        if is_whole_model and (directory / adapters.CONFIG_FILE).is_file():
            if base is None:
                raise UserError(f"{str(directory)!r} is an adapter. Name the model to merge it into with --base.")
            files = ModelFiles(base, adapter=directory)
            origin = adapters.read_adapter(directory).base_fingerprint, False
        else:
            origin = origin_of(files.file)
        if is_whole_model or tokenizer:
            vocab_size = load_spec(files.file, files.base, verify=True).vocab_size
            metadata = metadata_for(ModelMetadata.read(vocab_size, files.adapter, files.file), tokenizer)
        else:  # An adapter or a state can be exported without its base model, which alone tells the vocabulary's size.
            metadata = read_metadata(files.file)
        metadata = with_template(metadata, template) if template else metadata
        target, torch_dtype = _target(output, files, format), getattr(torch, DTYPES[dtype])
        record, inputs = ExportRecord("state" if format == "state" else "export", [], *origin), _inputs(files, target)
        _write(files, Export(target, format, torch_dtype, dtype == Q8_0, metadata, record, inputs, force))
    return target


def written_shapes(path: Path, format: str | None, dtype: str) -> dict[str, tuple[int, ...]]:
    """List the tensors in an export, under the names that they have there."""
    format = _choose_format(format, path, dtype)
    module = FORMATS[format].module
    if module and (own_reader := getattr(import_module(f"{__package__}.{module}"), f"{format}_shapes", None)):
        return own_reader(path)
    file = weights_file(path) or path
    tensors = adapters.read_adapter(path).tensors if format == "adapter" else read_tensor_file(file)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _choose_format(format: str | None, output: str | Path | None, dtype: str) -> str:
    if format not in (None, *FORMATS):
        raise UserError(f"There is no format {format!r}; choose from {', '.join(FORMATS)}.")
    if format is None and str(output) in FORMATS:
        raise UserError(f"{str(output)!r} is a format, and stands where the output's name goes. Add --format {output}.")
    require_local(output or "")
    suffix = Path(output).suffix if output and not _is_directory(output) else ""
    implied = next((name for name in FORMATS if suffix and FORMATS[name].suffix == suffix), None)
    format = format or implied or ("gguf" if dtype == Q8_0 else "pth")
    if implied and FORMATS[format].suffix != suffix:
        wanted = f"a {FORMATS[format].suffix} file" if FORMATS[format].suffix else "a directory"
        raise UserError(f"--format {format} writes {wanted}, and {str(output)!r} is named like something else.")
    if dtype not in DTYPES:
        raise UserError(f"Exporting as {dtype!r} is not supported; choose bf16 or fp32, or {Q8_0} for GGUF.")
    if dtype == Q8_0 and format != "gguf":
        raise UserError(f"Only GGUF holds {Q8_0}, and this export is {format}. Name a .gguf file, or choose bf16.")
    return format


def _target(output: str | Path | None, files: ModelFiles, format: str) -> Path:
    name = FORMATS[format].default_name
    if output:
        return Path(output, name if FORMATS[format].suffix and _is_directory(output) else "").expanduser()
    if files.adapter or is_on_hub(files.path):
        return Path(files.adapter or ".", name)
    return files.file / name if is_sharded_checkpoint(files.file) else _named(files.file).with_name(name)


def _named(path: Path) -> Path:
    return path.resolve() if path.name in ("", "..") else path


def _is_directory(output: str | Path) -> bool:
    return os.path.isdir(os.path.expanduser(output)) or str(output).endswith(("/", os.sep))


def _inputs(files: ModelFiles, target: Path) -> dict[str | Path, str]:
    """Return the files that the export must not replace."""
    run = run_record(files.file)
    inputs = dict.fromkeys(run.get("other_inputs", []), "what the run started from")
    start = find_model(files.base) if files.base else run.get("base_model")
    started_as = run.get("base_fingerprint")
    if started_as and target.is_file() and not _is_model(start, started_as) and _is_model(target, started_as):
        start = target  # It has moved there.
    if start and os.path.exists(start):
        inputs[start] = "the model that the run started from"
    if files.adapter:
        inputs[adapters.adapter_file(files.adapter)] = "the input"
    return inputs | {files.file: "the input"}


def _is_model(path: str | Path | None, fingerprint: str) -> bool:
    with suppress(UserError):
        return path is not None and fingerprint_of(path).matches(fingerprint)
    return False


def _write(files: ModelFiles, out: Export) -> None:
    content = read_file(files.file)
    saved, loss = weights_in(content, files.file), content.get(CHECKPOINT_KEY, {}).get("validation_loss")
    if not math.isfinite(loss or 0) and not out.force:
        raise UserError(
            f"The run of {str(files.file)!r} had diverged: its last validation loss was {loss}. "
            "Export an earlier checkpoint, or add --force."
        )
    if out.format == "state":
        _write_state(_checked_state(saved, out), out)
        if out.record.needs_lora:
            log.info("This state belongs to weights that the run also changed. Without --format, both are exported.")
    else:
        (_export_adapter if out.format == "adapter" else _export_model)(files, saved, out)
    if CHECKPOINT_KEY in content:
        log.info(f"Exported step {content['global_step']:,} from {files.file}.")


def _export_model(files: ModelFiles, saved: Weights, out: Export) -> None:
    """Write a whole model, and any tuned state beside it."""
    weights, format, is_state_in_place = files.weights(), FORMATS[out.format], False
    if not files.adapter and "blocks.0.att.r_k" in weights and _is_state(saved):
        raise UserError("This run tuned only the state, which an RWKV-7 model file cannot hold. Add --format state.")
    if files.adapter and (file := _own_state(replace(out, path=Path(files.adapter), format="adapter"))):
        log.info(f"The tuned state in {file} was exported with this adapter, and is part of the model.")
        weights |= weights_in(read_file(file), file)
        out = replace(out, inputs={**out.inputs, file: "the state of the adapter"})
        is_state_in_place = input_at(_state_beside(out).path, out.inputs) == out.inputs[file]
    with loading(files.file):
        model = empty_model(weights, out.dtype)
    spec, beside = model.spec, _state_beside(out)
    if format.suffix:
        _check_file(out, weights)
    if format.architectures and spec.arch not in format.architectures:
        others = [name for name in FORMATS if spec.arch in FORMATS[name].architectures]
        raise UserError(
            f"--format {out.format} holds {generations(format.architectures)}, and this model is RWKV-{spec.arch[1:]}. "
            f"Use --format {', '.join([*others, 'pth'])} or safetensors."
        )
    if format.architectures and spec.has_initial_state:
        raise UserError(
            f"This model has a tuned state, which --format {out.format} cannot hold, and without which it would answer "
            "otherwise. Use --format state, and --format pth for weights that the run also changed."
        )
    state = _checked_state(weights, beside) if spec.has_initial_state and not is_state_in_place else None
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if spec.arch == "v7":  # RWKV-7 programs would ignore a state in the model's file.
        shapes = {name: shape for name, shape in shapes.items() if not is_state_tensor(name)}

    remove_leftovers(out.path)
    write = getattr(import_module(f"{__package__}.{format.module}"), f"write_{out.format}")
    write(ModelExport(**vars(out), spec=spec, weights=weights, shapes=shapes))
    write_metadata(out.metadata, out.path)
    if state:
        _write_state(state, beside)
    if spec.has_initial_state and spec.arch == "v7":
        command = shlex.join(["infctx", "generate", str(out.path), "--state", str(beside.path)])
        log.info(f"An RWKV-7 file cannot hold the tuned state, so that is in {beside.path}. Use both:\n  {command}")
    elif spec.has_initial_state:
        log.info(f"The model includes the tuned state. For programs that do not read it there: {beside.path}.")
    elif files.file.resolve().with_suffix("") != out.path.resolve().with_suffix(""):  # Or it is the input's state too.
        _remove_stale_state(out)


def _export_adapter(files: ModelFiles, saved: Weights, out: Export) -> None:
    """Write an adapter, and any tuned state beside its directory."""
    run, beside = run_record(files.file), _state_beside(out)
    if (method := adapters.method_in(run.get("tuning") or {})) is None:
        raise UserError("--format adapter needs a checkpoint of a run with model.lora_r or miss_r. Leave --format out.")
    adapters.check_adapter_target(out.path, out.inputs, out.force)
    tensors = _finite({name: saved[name] for name in saved if not is_state_tensor(name)})
    state = _checked_state(saved, beside) if len(tensors) < len(saved) else None
    adapter = adapters.Adapter(method, tensors, run["base_fingerprint"])
    if bare := [name for name in adapter.whole_tensors if not name.endswith((".weight", ".bias"))]:
        log.warning(f"Only infctx will read this adapter: peft saves whole layers, and {bare[0]} is none.")
    adapters.write_adapter(adapter, out.path, out.dtype)
    write_metadata(out.metadata, out.path / adapters.TENSOR_FILE)
    if state:
        _write_state(state, beside)
        log.info(f"An adapter cannot hold the tuned state, so that is in {beside.path}. Use both.")
    else:
        _remove_stale_state(out)


def _state_beside(out: Export) -> Export:
    """Return the export of a tuned state that goes with a model or an adapter."""
    path, format = _named(out.path), FORMATS[out.format]
    stem = path.stem if format.suffix else path.name
    name = FORMATS["state"].default_name if path.name == format.default_name else f"{stem}-state.pth"
    record = replace(out.record, kind="state", beside=path.name)
    return replace(out, path=path.with_name(name), format="state", record=record)


def _own_state(out: Export) -> Path | None:
    """Return the state file that was written together with the export at `out.path`, if there is one."""
    beside = _state_beside(out)
    record = read_export_record(beside.path)
    return beside.path if record and record.beside == beside.record.beside else None


def _remove_stale_state(out: Export) -> None:
    if (file := _own_state(out)) and not input_at(file, out.inputs):
        with writing(file):
            file.unlink()
        write_metadata(None, file)
        log.info(f"Removed {file}, the tuned state of the export that was replaced.")


def _checked_state(weights: Weights, out: Export) -> dict[str, Tensor]:
    """Return the state's tensors, once it is known that they can be written."""
    names = sorted(filter(is_state_tensor, weights), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("--format state needs a checkpoint of a run with model.state_tuning. Leave --format out.")
    state = _finite({name: weights[name] for name in names})
    _check_file(out, state)
    return state


def _write_state(state: Mapping[str, Tensor], out: Export) -> None:
    save_pth({name: rounded(tensor, out.dtype) for name, tensor in state.items()}, out.path, out.record)
    write_metadata(out.metadata, out.path)


def _finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    adapters.check_fit(tensors, {name: tensor.shape for name, tensor in tensors.items()}, "The checkpoint")
    return tensors


def _is_state(weights: Mapping[str, Tensor]) -> bool:
    return all(is_state_tensor(str(name)) for name in weights)


def _check_file(out: Export, weights: Mapping[str, Tensor]) -> None:
    suffix = FORMATS[out.format].suffix
    force = out.force or (suffix == ".pth" and _replaces_format_1(out, weights))
    check_file_target(out.path, out.inputs, suffix, out.record.kind, force)


def _replaces_format_1(out: Export, weights: Mapping[str, Tensor]) -> bool:
    """Recognize a .pth export of format 1, which has no export record, of the same kind as `weights`: model or state.

    An export of a checkpoint has its tokenizer metadata beside it. Any other counts only under the default name, or if
    it holds the very same weights.
    """
    try:
        with zipfile.ZipFile(out.path) as archive:
            archive.getinfo("archive/.format_version")  # Given a path, torch would have named the directory after it.
        if read_export_record(out.path):
            return False
        old = read_tensor_file(out.path, verify=False)
        if not all(isinstance(tensor, Tensor) for tensor in old.values()) or _is_state(old) != _is_state(weights):
            return False
        has_default_name = out.path.name == FORMATS[out.format].default_name
        if has_default_name or (metadata_path(out.path).is_file() and read_metadata(out.path)):
            return True
    except (UserError, OSError, KeyError, zipfile.BadZipFile):
        return False
    return old.keys() == weights.keys() and all(
        torch.equal(tensor.flatten(), weights[name].to(tensor.dtype).flatten()) for name, tensor in old.items()
    )
