"""Where a model may be written: over an earlier result, but over nothing that could not be made again."""

import json
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from infctx.errors import UserError

SUFFIXES = {"pth": ".pth", "state": ".pth", "safetensors": ".safetensors", "gguf": ".gguf"}
"""Of the export formats that are one file. The others are folders."""
CONFIG, INDEX = "config.json", ".index.json"
WEIGHT_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX))
"""What holds the weights of a `save_pretrained` folder, in the order in which `transformers` looks."""
EXPORT_KEY = "infctx_export"
"""In the metadata of a safetensors or GGUF file that infctx wrote."""
EXPORT_VERSION = 1
_OTHER_MODELS = ("*.ckpt", "latest", "adapter_config.json", *WEIGHT_FILES)

Inputs = Mapping[str | Path, str]
"""The paths that must stay as they are, and what each of them is."""


def is_on_hub(path: str | Path) -> bool:
    return str(path).startswith("hf:/")  # A Path keeps only one of the two slashes.


def require_local(target: str | Path) -> None:
    if is_on_hub(target):
        raise UserError("infctx does not write to the hub. Name a path on this machine, and then use `hf upload`.")


def check_file_target(target: Path, inputs: Inputs, suffix: str = ".pth") -> None:
    require_local(target)
    if os.path.isdir(target):
        raise UserError(f"{str(target)!r} is a folder. Name the {suffix} file to write.")
    if what := input_at(target, inputs) or _lost_at(target, inputs, suffix):
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new {suffix} file.")


def check_folder_target(target: Path, inputs: Inputs, names: Collection[str]) -> None:
    """The files `names` are to go into the folder, beside whatever else it holds."""
    what = input_at(target, inputs) or input_at(target / WEIGHT_FILES[0], inputs)
    if not what and os.path.lexists(target) and not os.path.isdir(target):
        what = "a file"
    if not what:
        present = {path.name for pattern in (*names, *_OTHER_MODELS) for path in target.glob(pattern)}
        what = next((f"or hide its {name}" for name in sorted(present - set(exported_files(target)))), None)
    if what:
        raise UserError(f"Writing to {str(target)!r} could replace {what}. Name a new folder.")


def exported_files(folder: Path) -> list[str]:
    """What an earlier export wrote into this folder. `save_pretrained` drops the record, as it should."""
    names = (_export_record(folder / WEIGHT_FILES[0]) or {}).get("files", [])
    return [name for name in names if isinstance(name, str) and Path(name).name == name]


def input_at(target: Path, inputs: Inputs) -> str | None:
    for path, what in inputs.items():
        path = os.path.expanduser(path)
        is_same_file = os.path.exists(path) and os.path.exists(target) and os.path.samefile(path, target)
        if is_same_file or os.path.realpath(path) == os.path.realpath(target):
            return what
    return None


def _lost_at(target: Path, inputs: Inputs, suffix: str) -> str | None:
    if target.suffix == ".ckpt":
        return "a checkpoint"
    if not os.path.exists(target) or target.suffix == suffix == ".pth":
        return None
    for folder in (target.parent, *Path(os.path.realpath(target)).parents):
        if what := input_at(folder, inputs):
            return f"a part of {what}"
    if suffix == ".pth":
        return None if _is_model_file(target) else "a file that is no model in this format"
    is_ours = is_exported_gguf(target) if suffix == ".gguf" else (_export_record(target) or {}).get("files") == []
    return None if is_ours else "a file that is no earlier export of this kind"


def _is_model_file(path: Path) -> bool:
    """Whether torch saved it from a dictionary that starts with the official names."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = next((archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")), b"")
    except (OSError, zipfile.BadZipFile):
        return False
    return b"\0emb.weight" in pickle and b"state_dict" not in pickle


def _export_record(path: Path) -> dict[str, list[str]] | None:
    try:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 10**7))
        return dict(json.loads(json.loads(header)["__metadata__"][EXPORT_KEY]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_exported_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return start.startswith(b"GGUF") and EXPORT_KEY.encode() in start
