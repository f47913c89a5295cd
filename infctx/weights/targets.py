"""Where weights may be written: an earlier result of the same kind is replaced, and anything else needs `--force`.

infctx knows its results by the export record in each. A safetensors file has it in its metadata. A .pth file has it as
its zip comment, since other programs take every entry of the dictionary for a tensor. A program that loads either file
and saves it again drops the record. Any other format has `EXPORT_KEY` in its first 256 bytes.
"""

import json
import os
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from infctx.errors import UserError

EXPORT_KEY = "infctx_export"
EXPORT_VERSION = 2
_MAX_HEADER_BYTES = 10**7
CONFIG, INDEX = "config.json", ".index.json"
WEIGHT_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX))
"""The files that may hold the weights of a `save_pretrained` directory, in the order in which `transformers` looks."""

Inputs = Mapping[str | Path, str]
"""The paths that must stay as they are, and what each of them is."""


class Kind(StrEnum):
    EXPORT = "export"
    STATE = "state"
    INIT = "init"
    RESIZE = "resize"
    MERGE = "merge"


@dataclass(frozen=True)
class ExportRecord:
    kind: Kind = Kind.EXPORT
    files: list[str] = field(default_factory=list)
    """All the files of an exported directory."""
    base_fingerprint: str | None = None
    """The fingerprint of the model that an adapter or state tuning started from."""
    needs_lora: bool = False
    """Whether a state was tuned together with an adapter, and so does not suit the base model alone."""
    beside: str | None = None
    """The name of the model or adapter that a state was exported together with."""

    def to_json(self) -> str:
        entries = {key: value for key, value in asdict(self).items() if value or key != "beside"}
        return json.dumps({"format_version": EXPORT_VERSION, **entries})

    def zip_comment(self) -> bytes:
        return json.dumps({EXPORT_KEY: self.to_json()}).encode()


def read_export_record(path: Path) -> ExportRecord | None:
    """Return None for a file that has no record, or that cannot be read."""
    try:
        saved = json.loads(_metadata(path)[EXPORT_KEY])
        files = [name for name in saved["files"] if Path(name).name == name]
        kind = Kind(saved.get("kind", Kind.EXPORT))  # Format 1 has only the files.
        return ExportRecord(
            kind, files, saved.get("base_fingerprint"), saved.get("needs_lora", False), saved.get("beside")
        )
    except (OSError, ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile):
        return None


def is_on_hub(path: str | Path) -> bool:
    return str(path).startswith("hf:/")  # A Path keeps only one of the two slashes.


def require_local(target: str | Path) -> None:
    if is_on_hub(target):
        raise UserError("infctx does not write to the hub. Name a path on this machine, and then use `hf upload`.")


def check_file_target(
    target: Path, inputs: Inputs, suffix: str = ".pth", kind: Kind = Kind.EXPORT, force: bool = False
) -> None:
    """Refuse a target whose content would be lost. Even `force` never replaces an input or a checkpoint."""
    require_local(target)
    if os.path.isdir(target):
        raise UserError(f"{str(target)!r} is a directory. Name the {suffix} file to write.")
    if what := input_at(target, inputs) or _protected_at(target, inputs, suffix):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new {suffix} file.")
    if os.path.exists(target) and not force and not _is_earlier_result(target, suffix, kind):
        what = "export of this kind" if kind in (Kind.EXPORT, Kind.STATE) else f"result of {kind}"
        raise UserError(f"{str(target)!r} exists and is no earlier {what}. Name a new {suffix} file, or add --force.")


def check_directory_target(target: Path, inputs: Inputs, names: Collection[str], force: bool = False) -> None:
    """Refuse a directory in which the files `names` would replace or hide anything but an earlier export."""
    what = input_at(target, inputs) or input_at(target / WEIGHT_FILES[0], inputs)
    if not what and os.path.lexists(target) and not os.path.isdir(target):
        what = "a file"
    others = sorted(set(os.listdir(target)) - set(exported_files(target))) if os.path.isdir(target) else []
    for name in others:
        if name.endswith(".ckpt") or name in ("latest", "adapter_config.json"):
            what = what or f"or hide its {name}"
    if what:
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new directory.")
    if not force and (foreign := [name for name in others if name in (*names, *WEIGHT_FILES)]):
        raise UserError(
            f"Writing to {str(target)!r} could replace or hide its {foreign[0]}, which is of no earlier export. "
            "Name a new directory, or add --force."
        )


def exported_files(directory: Path) -> list[str]:
    """List the files that an earlier export wrote into this directory."""
    record = read_export_record(directory / WEIGHT_FILES[0])
    return record.files if record else []


def input_at(target: Path, inputs: Inputs) -> str | None:
    """Describe the input that `target` names, if it names one."""
    for path, what in inputs.items():
        path = os.path.expanduser(path)
        is_same_file = os.path.exists(path) and os.path.exists(target) and os.path.samefile(path, target)
        if is_same_file or os.path.realpath(path) == os.path.realpath(target):
            return what
    return None


def _protected_at(target: Path, inputs: Inputs, suffix: str) -> str | None:
    """Describe what is at `target`, if not even `--force` may replace it."""
    if target.suffix == ".ckpt":
        return "a checkpoint"
    if not os.path.exists(target) or target.suffix == suffix == ".pth":
        return None
    for directory in (target.parent, *Path(os.path.realpath(target)).parents):
        # A sharded checkpoint is where its exports go by default.
        if (what := input_at(directory, inputs)) and not _is_earlier_result(target, suffix, Kind.EXPORT):
            return f"a part of {what}"
    if (
        target.suffix == suffix
        or read_export_record(target)
        or _starts_with_export_key(target)
        or _is_model_file(target)
    ):
        return None
    return "a file that is no model in this format, and no earlier export"


def _is_earlier_result(target: Path, suffix: str, kind: Kind) -> bool:
    if suffix not in (".pth", ".safetensors"):
        return _starts_with_export_key(target)
    record = read_export_record(target)
    return record is not None and record.kind == kind and not record.files


def _is_model_file(path: Path) -> bool:
    """Tell whether torch saved the file from a dictionary that starts with the official names."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = next((archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")), b"")
    except (OSError, zipfile.BadZipFile):
        return False
    return b"\0emb.weight" in pickle and b"state_dict" not in pickle


def _starts_with_export_key(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return EXPORT_KEY.encode() in file.read(256)
    except OSError:
        return False


def _metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        start = file.read(8)
        if not start.startswith(b"PK\3\4"):
            return json.loads(file.read(min(int.from_bytes(start, "little"), _MAX_HEADER_BYTES)))["__metadata__"]
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.comment)
