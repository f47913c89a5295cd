"""The record that infctx puts into each file of weights that it writes, by which it knows that file later.

A safetensors file has it in its metadata. A .pth file has it as its zip comment, since other programs take every entry
of the dictionary for a tensor. A program that loads either file and saves it again drops the record.
"""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

EXPORT_KEY = "infctx_export"
EXPORT_VERSION = 2
_MAX_HEADER_BYTES = 10**7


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
    """All the files of an exported folder."""
    base_fingerprint: str | None = None
    """Of the model that LoRA or state tuning started from."""
    needs_lora: bool = False
    """Whether a state was tuned together with LoRA, and so does not suit the base model alone."""

    def to_json(self) -> str:
        return json.dumps({"format_version": EXPORT_VERSION, **asdict(self)})

    def zip_comment(self) -> bytes:
        return json.dumps({EXPORT_KEY: self.to_json()}).encode()


def read_export_record(path: Path) -> ExportRecord | None:
    """Return None for a file that has no record, or that cannot be read."""
    try:
        saved = json.loads(_metadata(path)[EXPORT_KEY])
        files = [name for name in saved["files"] if Path(name).name == name]
        kind = Kind(saved.get("kind", Kind.EXPORT))  # Format 1 has only the files.
        return ExportRecord(kind, files, saved.get("base_fingerprint"), saved.get("needs_lora", False))
    except (OSError, ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile):
        return None


def is_exported_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return start.startswith(b"GGUF") and EXPORT_KEY.encode() in start


def _metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        start = file.read(8)
        if not start.startswith(b"PK\3\4"):
            return json.loads(file.read(min(int.from_bytes(start, "little"), _MAX_HEADER_BYTES)))["__metadata__"]
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.comment)
