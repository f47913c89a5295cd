"""Where a model may be written. An earlier result of the same kind is replaced; anything else needs `--force`."""

import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from infctx.errors import UserError
from infctx.weights.export_record import Kind, is_exported_gguf, read_export_record

SUFFIXES = {"pth": ".pth", "state": ".pth", "safetensors": ".safetensors", "gguf": ".gguf"}
"""Of the export formats that are one file. The others are folders."""
CONFIG, INDEX = "config.json", ".index.json"
WEIGHT_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX))
"""What holds the weights of a `save_pretrained` folder, in the order in which `transformers` looks."""

Inputs = Mapping[str | Path, str]
"""The paths that must stay as they are, and what each of them is."""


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
        raise UserError(f"{str(target)!r} is a folder. Name the {suffix} file to write.")
    if what := input_at(target, inputs) or _protected_at(target, inputs, suffix):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new {suffix} file.")
    if os.path.exists(target) and not force and not _is_earlier_result(target, suffix, kind):
        what = "export of this kind" if kind in (Kind.EXPORT, Kind.STATE) else f"result of {kind}"
        raise UserError(f"{str(target)!r} exists and is no earlier {what}. Name a new {suffix} file, or add --force.")


def check_folder_target(target: Path, inputs: Inputs, names: Collection[str], force: bool = False) -> None:
    """The files `names` are to go into the folder, beside whatever else it holds."""
    what = input_at(target, inputs) or input_at(target / WEIGHT_FILES[0], inputs)
    if not what and os.path.lexists(target) and not os.path.isdir(target):
        what = "a file"
    others = sorted(set(os.listdir(target)) - set(exported_files(target))) if os.path.isdir(target) else []
    for name in others:
        if name.endswith(".ckpt") or name in ("latest", "adapter_config.json"):
            what = what or f"or hide its {name}"
    if what:
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new folder.")
    if not force and (foreign := [name for name in others if name in (*names, *WEIGHT_FILES)]):
        raise UserError(
            f"Writing to {str(target)!r} could replace or hide its {foreign[0]}, which is of no earlier export. "
            "Name a new folder, or add --force."
        )


def exported_files(folder: Path) -> list[str]:
    """What an earlier export wrote into this folder. `save_pretrained` drops the record, as it should."""
    record = read_export_record(folder / WEIGHT_FILES[0])
    return record.files if record else []


def input_at(target: Path, inputs: Inputs) -> str | None:
    for path, what in inputs.items():
        path = os.path.expanduser(path)
        is_same_file = os.path.exists(path) and os.path.exists(target) and os.path.samefile(path, target)
        if is_same_file or os.path.realpath(path) == os.path.realpath(target):
            return what
    return None


def _protected_at(target: Path, inputs: Inputs, suffix: str) -> str | None:
    if target.suffix == ".ckpt":
        return "a checkpoint"
    if not os.path.exists(target) or target.suffix == suffix == ".pth":
        return None
    for folder in (target.parent, *Path(os.path.realpath(target)).parents):
        # A sharded checkpoint is where its exports go by default.
        if (what := input_at(folder, inputs)) and not _is_earlier_result(target, suffix, Kind.EXPORT):
            return f"a part of {what}"
    if target.suffix == suffix or read_export_record(target) or is_exported_gguf(target) or _is_model_file(target):
        return None
    return "a file that is no model in this format, and no earlier export"


def _is_earlier_result(target: Path, suffix: str, kind: Kind) -> bool:
    if suffix == ".gguf":
        return is_exported_gguf(target)
    record = read_export_record(target)
    return record is not None and record.kind == kind and not record.files


def _is_model_file(path: Path) -> bool:
    """Whether torch saved it from a dictionary that starts with the official names."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = next((archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")), b"")
    except (OSError, zipfile.BadZipFile):
        return False
    return b"\0emb.weight" in pickle and b"state_dict" not in pickle
