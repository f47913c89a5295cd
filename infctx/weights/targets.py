"""Where weights may be written: an earlier result of the same kind is replaced, and anything else needs `--force`."""

import json
import os
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from infctx.errors import UserError
from infctx.weights.hub import WEIGHT_FILES, is_on_hub
from infctx.weights.tensor_files import read_tensor_file

EXPORT_KEY = "infctx_export"
EXPORT_VERSION = 2
_MAX_HEADER_BYTES = 10**7

Inputs = Mapping[str | Path, str]
"""The paths that must stay as they are, and what each of them is."""
Kind = Literal["export", "state", "init", "resize", "merge"]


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
        if "emb.weight" in read_tensor_file(target, verify=False):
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
