"""A file's bytes, unpacked. Compression is told by content, so a wrong name does no harm."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from infctx.data.sources.warning_once import WarningOnce
from infctx.errors import UserError

EXTENSIONS = {
    "text": (".txt", ".text", ".md"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "tsv": (".tsv", ".tab", ".csv"),
    "parquet": (".parquet", ".pq"),
    "binidx": (".idx", ".bin"),
}
SYSTEM_PREFIXES = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")

_PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.CompressedInputStream, compression="zstd"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True)
class File:
    name: str
    open_stored: Callable[[], IO[bytes]]
    """Opens the bytes as they are stored, with seeking."""
    member: str | None = None
    """The file within, if this is a zip archive."""
    encoding: str | None = None
    warn: WarningOnce = field(default_factory=WarningOnce, compare=False, repr=False)

    @classmethod
    def at(cls, path: Path, encoding: str | None = None, member: str | None = None) -> "File":
        return cls(str(path), partial(_open_binary, path), member, encoding)

    def __str__(self) -> str:
        return f"{self.name}/{self.member}" if self.member else self.name

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        with self._explaining(), ExitStack() as stack:
            stream = stored = stack.enter_context(self.open_stored())
            if self.member:
                stream = stack.enter_context(self._open_member(stack.enter_context(zipfile.ZipFile(stream))))
            start = stream.read(16)
            stream.seek(0)
            for signature, unpack in _UNPACKERS.items():
                if re.match(signature, start):
                    stream = stack.enter_context(unpack(stream))
            if seekable and stream is not stored:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                stream = copy
            yield stream

    def members(self, kind: str) -> list["File"]:
        """The files of this kind within a zip archive. Any other file is its own only member."""
        if self.member:
            return [self]
        with self._explaining(), self.open_stored() as stream:
            if stream.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
                return [self]
            names = sorted(entry.filename for entry in zipfile.ZipFile(stream).infolist() if not entry.is_dir())
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UserError(f"{self} is a spreadsheet or an office document. Save it as CSV or as plain text.")
        if len(set(names)) < len(names):
            raise UserError(f"{self} holds two files of the same name. Unpack it and keep those that you want.")
        names = [name for name in names if not any(part.startswith(SYSTEM_PREFIXES) for part in PurePath(name).parts)]
        chosen = [name for name in names if is_of_kind(name, kind) or (len(names) == 1 and not extension(name))]
        others = listed(sorted(set(names) - set(chosen)))
        if not chosen:
            raise UserError(
                f"{self} has no files that end in {', '.join(EXTENSIONS[kind])}; it holds {others or 'nothing'}.\n"
                "Check data.source, or move the archive away."
            )
        if others:
            self.warn(f"Not read from {self}: {others}.")
        return [replace(self, member=name) for name in chosen]

    def _open_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        try:
            return archive.open(str(self.member))
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise UserError(f"{self} cannot be unpacked ({error}). Unpack the archive first.") from error

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise UserError(
                f"{self} cannot be read: {error}\nIf it is damaged or incomplete, copy or download it again."
            ) from error


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def extension(name: str | PurePath) -> str:
    """The extension that tells the kind, beneath that of any compression."""
    path = PurePath(str(name).lower())
    return path.with_suffix("").suffix if path.suffix in _PACKED else path.suffix


def is_of_kind(name: str | PurePath, kind: str) -> bool:
    return extension(name) in EXTENSIONS[kind] and PurePath(name).name.lower() != "readme.md"


def kind_of(name: str | PurePath) -> str | None:
    return next((kind for kind in EXTENSIONS if is_of_kind(name, kind)), None)


def listed(names: Sequence[object], limit: int = 5) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more
