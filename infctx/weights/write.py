"""Round weights to their file's dtype, and write model files and checkpoints without replacing anyone's work."""

import json
import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from infctx.errors import UserError
from infctx.files import atomic_file, atomic_files, remove_leftovers, writing
from infctx.model.rwkv import RWKV
from infctx.weights.hub import WEIGHT_FILES, is_on_hub
from infctx.weights.tensor_files import is_zip, read_tensor_file

EXPORT_KEY = "infctx_export"
EXPORT_VERSION = 2
_MAX_HEADER_BYTES = 10**7

Inputs = Mapping[str | Path, str]
"""The paths that must stay as they are, and what each of them is."""
Kind = Literal["export", "state", "init", "resize", "merge"]

_ENTRIES_AT_ONCE = 1 << 18
_SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@dataclass(frozen=True)
class ExportRecord:
    """Marks a file as a result of infctx. A program that loads the file and saves it again drops the record.

    A safetensors file has it in its metadata. A .pth file has it as its zip comment, since other programs take every
    entry of the dictionary for a tensor. Any other format only has `EXPORT_KEY` in its first 256 bytes.
    """

    kind: Kind = "export"
    files: list[str] = field(default_factory=list)
    """All the files of an exported directory."""
    base_fingerprint: str | None = None
    """The fingerprint of the model that an adapter or state tuning started from."""
    needs_lora: bool = False
    """Whether a state was tuned together with an adapter, and so does not suit the base model alone."""
    beside: str | None = None
    """The name of the model or adapter that a state was exported together with."""

    def as_metadata(self) -> dict[str, str]:
        entries = {key: value for key, value in asdict(self).items() if value or key != "beside"}
        return {EXPORT_KEY: json.dumps({"format_version": EXPORT_VERSION, **entries})}


def read_export_record(path: Path) -> ExportRecord | None:
    with suppress(ValueError, KeyError, TypeError):
        saved = json.loads(file_metadata(path)[EXPORT_KEY])
        # Format 1 has only the files.
        values = {key: saved[key] for key in ("kind", "base_fingerprint", "needs_lora", "beside") if key in saved}
        return ExportRecord(files=[name for name in saved["files"] if Path(name).name == name], **values)
    return None


def file_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file or the zip comment of a .pth file, or nothing if that fails."""
    errors = (OSError, ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile)
    with suppress(*errors), path.open("rb") as file:
        start = file.read(8)
        if start.startswith(b"PK\3\4"):
            return dict(json.loads(zipfile.ZipFile(file).comment))
        return dict(json.loads(file.read(min(int.from_bytes(start, "little"), _MAX_HEADER_BYTES)))["__metadata__"])
    return {}


def require_local(target: str | Path) -> None:
    if is_on_hub(target):
        raise UserError("infctx does not write to the hub. Name a path on this machine, and then use `hf upload`.")


def input_at(target: Path, inputs: Inputs) -> str | None:
    """Describe the input that `target` names, if it names one."""
    for path, what in inputs.items():
        path = os.path.expanduser(path)
        is_same_file = os.path.exists(path) and os.path.exists(target) and os.path.samefile(path, target)
        if is_same_file or os.path.realpath(path) == os.path.realpath(target):
            return what
    return None


def check_file_target(
    target: Path, inputs: Inputs, suffix: str = ".pth", kind: Kind = "export", force: bool = False
) -> None:
    """Refuse a target whose content would be lost. Even `force` never replaces an input or a checkpoint."""
    require_local(target)
    if os.path.isdir(target):
        raise UserError(f"{str(target)!r} is a directory. Name the {suffix} file to write.")
    if what := input_at(target, inputs) or _protected_at(target, inputs, suffix):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new {suffix} file.")
    if os.path.exists(target) and not force and not _is_earlier_result(target, suffix, kind):
        what = "export of this kind" if kind in ("export", "state") else f"result of {kind}"
        raise UserError(f"{str(target)!r} exists and is no earlier {what}. Name a new {suffix} file, or add --force.")


def check_directory_target(
    target: Path, inputs: Inputs, names: Collection[str], earlier: Collection[str], force: bool
) -> None:
    """Refuse a directory in which the format's files, `names`, would replace or hide any but an `earlier` export's."""
    protected = [input_at(path, inputs) for path in (target, *(target / name for name in names))]
    if os.path.lexists(target) and not os.path.isdir(target):
        protected.append("a file")
    others = sorted(set(os.listdir(target)) - set(earlier)) if os.path.isdir(target) else []
    # A directory is read as only one of a checkpoint, an adapter and a model.
    other_kinds = {"latest", "adapter_config.json", *WEIGHT_FILES} - set(names)
    protected += [f"or hide its {name}" for name in others if name.endswith(".ckpt") or name in other_kinds]
    if what := next(filter(None, protected), None):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new directory.")
    if not force and (foreign := [name for name in others if name in names]):
        raise UserError(
            f"Writing to {str(target)!r} could replace or hide its {foreign[0]}, which is of no earlier export. "
            "Name a new directory, or add --force."
        )


def _protected_at(target: Path, inputs: Inputs, suffix: str) -> str | None:
    """Describe what is at `target`, if not even `--force` may replace it."""
    if target.suffix == ".ckpt":
        return "a checkpoint"
    if not os.path.exists(target) or target.suffix == suffix == ".pth":
        return None
    for directory in (target.parent, *Path(os.path.realpath(target)).parents):
        # A sharded checkpoint is where its exports go by default.
        if (what := input_at(directory, inputs)) and not _is_earlier_result(target, suffix, "export"):
            return f"a part of {what}"
    if target.suffix == suffix or read_export_record(target) or _starts_with_export_key(target):
        return None
    with suppress(UserError):
        if is_zip(target) and "emb.weight" in read_tensor_file(target, verify=False):
            return None
    return "a file that is no model in this format, and no earlier export"


def _is_earlier_result(target: Path, suffix: str, kind: Kind) -> bool:
    if suffix not in (".pth", ".safetensors"):
        return _starts_with_export_key(target)
    record = read_export_record(target)
    return record is not None and record.kind == kind and not record.files


def _starts_with_export_key(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return EXPORT_KEY.encode() in file.read(256)
    return False


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy in `dtype`. Values that it can hold stay as they are, and equal inputs round alike.

    A short run moves most weights by less than half a bf16 step, so rounding to the nearest value would undo it.
    Rounding to 16 bits is therefore stochastic: it picks one of the two neighbors so that the mean is kept.
    """
    tensor = tensor.detach()
    result = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize > 2 or tensor.dtype == dtype:
        return result
    parts = zip(tensor.reshape(-1).split(_ENTRIES_AT_ONCE), result.view(-1).split(_ENTRIES_AT_ONCE), strict=True)
    for part, nearest in parts:
        exact = part.float().contiguous()
        error = exact - nearest
        if not error.any():
            continue
        # The bits of a float count its steps away from zero.
        other = (nearest.view(torch.int16) + (exact.abs() - nearest.abs()).sign().to(torch.int16)).view(dtype)
        chance = error / (other.float() - nearest)
        # Seeded by the values: with a fixed seed, the same weights would lose their updates in every export.
        uniform = torch.rand(len(exact), generator=torch.Generator().manual_seed(zlib.crc32(exact.numpy().data)))
        nearest.copy_(other.where(uniform < chance, nearest))
    return result


def save_durably(content: Mapping[str, object], path: str | Path, zip_comment: bytes = b"") -> None:
    """Call `torch.save` with CRCs turned on, and sync the file to disk."""
    with open(path, "wb") as file, serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, file)
        if zip_comment:  # An archive ends with its comment's length, which torch leaves at 0, and then the comment.
            file.seek(-2, os.SEEK_END)
            file.write(len(zip_comment).to_bytes(2, "little") + zip_comment)
        file.flush()
        os.fsync(file.fileno())


def save_pth(tensors: Mapping[str, Tensor], path: Path, record: ExportRecord) -> None:
    """Write the flat dictionary of tensors that the `rwkv` package and its relatives load."""
    # A view of a checkpoint's flat buffer would bring all of that buffer into the file.
    content = {name: t.clone() if t.untyped_storage().nbytes() > t.nbytes else t for name, t in tensors.items()}
    remove_leftovers(path)
    with writing(path), atomic_file(path) as staged:
        save_durably(content, staged, json.dumps(record.as_metadata()).encode())


def save_model(model: RWKV, path: Path, dtype: torch.dtype) -> None:
    """Write a model as `infctx init` does."""
    tensors = {name: tensor.to("cpu", dtype) for name, tensor in model.state_dict().items()}
    save_pth(tensors, path, ExportRecord("init"))


def save_directory(
    directory: Path,
    tensor_file: str,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    texts: Mapping[str, str],
    outdated: Iterable[str] = (),
) -> None:
    """Write a safetensors file and text files, of which the last is the config, and remove the `outdated` files."""
    with writing(directory), atomic_files(directory, [tensor_file, *texts], outdated) as staged:
        save_safetensors(tensors, staged[tensor_file], metadata)
        for name, text in texts.items():
            staged[name].write_text(text + "\n", encoding="utf-8")


def save_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """Replace the library's writer, which orders the metadata at random and leaves a temporary file when killed."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # Keeps each tensor aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].detach().contiguous().view(-1).view(torch.uint8).numpy().data)
