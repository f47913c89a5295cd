"""Make a model file: a new one, one with a larger vocabulary, or one model merged into another."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.console import showing_logs
from infctx.errors import UserError
from infctx.model.building import empty_model
from infctx.model.rwkv import RWKV, new_model
from infctx.model.spec import ModelSpec, new_spec, read_spec
from infctx.ops.host_memory import free_memory
from infctx.tokenizer import load_tokenizer
from infctx.weights.load import out_of_memory_as
from infctx.weights.metadata import ModelMetadata, check_growth, describe, is_untrained, metadata_for, write_metadata
from infctx.weights.read import find_model, read_weights, run_record
from infctx.weights.tensor_files import loading
from infctx.weights.write import ExportRecord, Kind, check_file_target, rounded, save_model, save_pth

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
_SMALLER = "Lower --n_layer, --n_embd or --vocab_size, or use a machine with more memory."


@showing_logs()
def init(
    output: str | Path,
    *,
    n_layer: int,
    n_embd: int,
    vocab_size: int,
    arch: str = "v7",
    head_size: int = 64,
    dim_ffn: int | None = None,
    emb_scale: float = 1e-4,
    seed: int | None = None,
    force: bool = False,
) -> ModelSpec:
    """Write an untrained model in bf16, and return its sizes. Only with `force` does it replace a trained one.

    `vocab_size` is 65536 for the World tokenizer, 50277 for NeoX, and 256 for bytes.
    """
    spec = new_spec(arch, n_layer, n_embd, vocab_size, head_size, dim_ffn)
    output = Path(output).expanduser()
    check_file_target(output, {}, force=True)
    if output.exists() and not force and not is_untrained(output):
        raise UserError(f"{str(output)!r} exists and is not an untrained model. Name a new file, or add --force.")
    if (needed := _peak_bytes(spec)) > (free := free_memory() or 2**60):
        amount = f"about {needed / 1e9:,.1f} GB" if math.isfinite(needed) else "an impossible amount"
        raise UserError(f"This model needs {amount} of memory, and {free / 1e9:,.1f} GB are free. {_SMALLER}")
    torch.manual_seed(torch.seed() if seed is None else seed)
    # A limit such as ulimit -v is not in the figure above.
    with out_of_memory_as(f"Out of memory: this model needs about {needed / 1e9:,.1f} GB. {_SMALLER}"):
        # Converted in place, one tensor at a time, so that saving needs no second copy.
        save_model(new_model(spec, emb_scale).bfloat16(), output, torch.bfloat16)
    return spec


def resize_model(
    model: str | Path,
    output: str | Path,
    *,
    vocab_size: int | None = None,
    add_tokens: int = 0,
    tokenizer: str | None = None,
    force: bool = False,
) -> tuple[int, int]:
    """Grow a model's vocabulary to a tokenizer's size, to `vocab_size` or by `add_tokens`. Return both sizes."""
    output = _checked_output(output, [model], "resize", force)
    loaded = load_tokenizer(tokenizer) if tokenizer else None
    if tokenizer is not None and not (loaded and loaded.vocab_size):
        raise UserError(f"--tokenizer {tokenizer!r} has no vocabulary. Give --vocab_size instead.")
    weights = _read_input(model, output)
    old_size = len(weights["emb.weight"])
    new_size = loaded.vocab_size if loaded else vocab_size or old_size + add_tokens
    if new_size < old_size:
        raise UserError(
            f"The model has {old_size:,} tokens, and {new_size:,} would shrink it. A vocabulary can only grow; "
            "a model with more rows than its tokenizer has tokens works as it is."
        )
    if new_size == old_size:
        raise UserError(f"The model has {old_size:,} tokens already. Use it as it is.")
    weights |= {key: _grown(weights[key], new_size) for key in ("emb.weight", "head.weight")}
    old = ModelMetadata.read(old_size, model)
    metadata = metadata_for(old, None)
    if loaded:
        check_growth(old, loaded)
        metadata = replace(describe(loaded, {}), template=old.recorded.template)
    save_pth(weights, output, ExportRecord("resize"))
    write_metadata(metadata, output)
    return old_size, new_size


def merge_models(
    source: str | Path,
    target: str | Path,
    output: str | Path,
    *,
    average: bool = False,
    interpolate: bool = False,
    force: bool = False,
) -> Path:
    """Write the target model with its tensors replaced by, or averaged with, the source's of the same name.

    A smaller tensor goes into the center of the target's, or with `interpolate` is resampled to its shape.
    """
    output = _checked_output(output, [source, target], "merge", force)
    weights = _merged(_read_input(source, output), _read_input(target, output), average, interpolate)
    save_pth(weights, output, ExportRecord("merge"))
    write_metadata(None, output)
    return output


def _checked_output(path: str | Path, inputs: list[str | Path], kind: Kind, force: bool) -> Path:
    name, output = str(path), Path(os.path.expanduser(path))
    if name.endswith(("/", os.sep)):
        raise UserError(f"{name!r} is a directory. Name the .pth file to write.")
    if output.suffix in (".safetensors", ".gguf"):
        raise UserError(f"{name!r} would hold a .pth file. Name it so, and convert it with `infctx export`.")
    check_file_target(output, dict.fromkeys(inputs, "an input"), kind=kind, force=force)
    return output


def _read_input(path: str | Path, output: Path) -> dict[str, Tensor]:
    """Check that the file holds a model, and return its tensors in their own shapes and dtypes."""
    record = run_record(file := find_model(path, announce=True))
    if record.get("tuning"):  # Such a checkpoint holds only what was trained, so its starting model is an input too.
        check_file_target(output, {record["base_model"]: "an input"}, force=True)
    weights = read_weights(file)
    with loading(file):
        empty_model(weights)
    return {name: tensor.detach() for name, tensor in weights.items()}


def _peak_bytes(spec: ModelSpec) -> float:
    """Count the fp32 weights, and two copies of the largest matrix for its QR decomposition. Nothing is allocated."""
    if max(spec.n_layer, spec.n_embd, spec.vocab_size, spec.dim_ffn) > 2**29:  # torch could not even count that.
        return math.inf
    with torch.device("meta"):
        model = RWKV(replace(spec, n_layer=min(2, spec.n_layer)))
    sizes = [parameter.numel() for parameter in model.parameters()]
    block = sum(parameter.numel() for parameter in model.blocks[-1].parameters())
    return 4 * (sum(sizes) + block * (spec.n_layer - len(model.blocks)) + 2 * max(sizes))


def _grown(matrix: Tensor, rows: int) -> Tensor:
    """Append rows to an embedding or a head, each the mean of the old rows.

    A new token's logit is then the mean of the old logits, so its probability is at most 1 / the old size, in any
    context. A row of zeros would give the logit 0, which may be far above all that a trained model puts out.
    """
    try:
        grown = matrix.new_empty(rows, *matrix.shape[1:])
    except RuntimeError as error:
        raise UserError(f"A vocabulary of {rows:,} tokens does not fit in this machine's memory.") from error
    grown[: len(matrix)] = matrix
    total = torch.stack([part.double().sum(0) for part in matrix.split(_ROWS_AT_ONCE)]).sum(0)
    grown[len(matrix) :] = (total / len(matrix)).to(matrix.dtype)
    return grown


def _merged(
    source: dict[str, Tensor], target: dict[str, Tensor], average: bool, interpolate: bool
) -> dict[str, Tensor]:
    _check_sizes(read_spec(source), read_spec(target))
    aligned = {
        key: part for key in source if key in target and (part := _aligned(source[key], target[key])) is not None
    }
    for key, part in aligned.items():
        if not interpolate and any(size > room for size, room in zip(part.shape, target[key].shape, strict=True)):
            raise UserError(
                f"The source's {key!r} has the shape {tuple(part.shape)}, which does not fit into the target's "
                f"{tuple(target[key].shape)}. Choose a larger target, or add --resize_mode reshape."
            )
    if unused := [key for key in source if key not in aligned]:
        listed = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
        log.warning(f"These tensors of the source have no counterpart in the target, and were left out: {listed}.")
    written = {key: _written(part, target[key], average, interpolate) for key, part in aligned.items()}
    if overflown := next((key for key, tensor in written.items() if not tensor.float().isfinite().all()), None):
        raise UserError(f"The source's {overflown!r} is too large for {target[overflown].dtype}. Use a bf16 target.")
    resized = sum(part.shape != target[key].shape for key, part in aligned.items())
    log.info(f"Merged {len(written)} of the target's {len(target)} tensors, {resized} of them from another shape.")
    return target | written


def _check_sizes(small: ModelSpec, large: ModelSpec) -> None:
    if small.vocab_size != large.vocab_size:
        raise UserError(
            f"The source has {small.vocab_size:,} tokens and the target {large.vocab_size:,}; they must be the same. "
            "If one tokenizer only adds to the other, `infctx resize` grows the smaller model."
        )
    if small.n_layer > large.n_layer or small.n_embd > large.n_embd:
        raise UserError(
            f"The source ({small.n_layer} layers x {small.n_embd}) is deeper or wider than the target "
            f"({large.n_layer} layers x {large.n_embd}). Name the smaller model first."
        )
    if small.arch != large.arch:
        log.warning(
            f"The source is RWKV-{small.arch[1:]} and the target RWKV-{large.arch[1:]}. Tensors are matched by name, "
            "although they may not mean the same."
        )


def _aligned(part: Tensor, whole: Tensor) -> Tensor | None:
    """Give `part` the axes of `whole`, if they differ only by axes of length 1, which converters drop or add."""
    if part.dim() == whole.dim():
        return part
    sizes = [size for size in part.shape if size != 1]
    if len(sizes) != sum(size != 1 for size in whole.shape):
        return None
    return part.reshape([1 if size == 1 else sizes.pop(0) for size in whole.shape])


def _written(part: Tensor, whole: Tensor, average: bool, interpolate: bool) -> Tensor:
    exact = torch.float64 if whole.dtype == torch.float64 else torch.float32
    part, result = part.to(exact), whole.to(exact, copy=True)
    region = result
    for axis, room in enumerate(whole.shape):
        if interpolate:
            part = _interpolated(part, axis, room)
        else:
            region = region.narrow(axis, room // 2 - part.shape[axis] // 2, part.shape[axis])
    region.copy_((region + part) / 2 if average else part)
    return rounded(result, whole.dtype)


def _interpolated(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Interpolate linearly along one axis, keeping the first and last entries."""
    if tensor.shape[axis] == size:
        return tensor
    moved = tensor.movedim(axis, -1)
    lines = F.interpolate(moved.reshape(1, -1, moved.shape[-1]), size, mode="linear", align_corners=True)
    return lines.reshape(*moved.shape[:-1], size).movedim(-1, axis)
