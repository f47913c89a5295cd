"""Open a data file as bytes or as text, whether it is plain, compressed or in a zip archive."""

import bz2
import codecs
import gzip
import io
import json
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
from typing import IO

import pyarrow as pa

from infctx.data.sources.row import MAX_ROW_SIZE, WarningOnce, error_at, too_long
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
PIECE_SIZE = 1 << 16

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")
# By magic number, because downloads often have the wrong extension.
_DECOMPRESSORS: dict[bytes, Callable] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.CompressedInputStream, compression="zstd"),
}
_OFFICE = "a spreadsheet or an office document. Save it as CSV or as plain text."
_OTHER_FORMATS = {
    rb"PAR1\x15": "a Parquet file. Set `source: parquet`.",
    rb"MMIDIDX\x00": "a binidx index. Set `source: binidx`.",
    rb"\xd0\xcf\x11\xe0": _OFFICE,
    rb"%PDF-\d|\{\\rtf1": "a PDF or rich-text document. Save it as plain text.",
    rb"(?s:.{257})ustar(\x00|  \x00)|7z\xbc\xaf|Rar!\x1a|PK\x03\x04": "an archive. Unpack it first.",
    rb"version https://git-lfs\S+\s+oid ": "only a Git LFS pointer to the data. Fetch the data with `git lfs pull`.",
}
_ENCODING_REMEDY = (
    "Save the file as plain text in UTF-8, or name its encoding, as in data.source_dataset_params: {encoding: cp1252}. "
    "Others are gb18030 and utf-16-le."
)

# Bytes that do not decode become NUL, which text never holds. One search then finds both faults, and their line.
codecs.register_error("infctx.nul", lambda error: ("\0", error.end))


@dataclass(frozen=True)
class File:
    """A local or remote file, or one member of a zip archive."""

    name: str
    open_stored: Callable[[], IO[bytes]]
    """Opens the stored bytes, which may be compressed, as a seekable stream."""
    member: str | None = None
    encoding: str | None = None
    first_line: int = 1
    """The number of its first line, if it is a part of a longer file."""
    warn: WarningOnce = field(default_factory=WarningOnce, compare=False, repr=False)

    @classmethod
    def at(cls, path: Path) -> "File":
        return cls(str(path), partial(path.open, "rb"))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.name}/{self.member}" if self.member else self.name

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. With `seekable`, compressed content is copied to a temporary file first."""
        with self._stored() as stored, ExitStack() as stack:
            try:
                stream = stack.enter_context(zipfile.ZipFile(stored).open(self.member)) if self.member else stored
            except RuntimeError as error:  # A password, or a method that Python lacks.
                raise UserError(f"{self} cannot be unpacked ({error}). Unpack the archive first.") from error
            start = stream.read(16)
            stream.seek(0)
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, start):
                    stream = stack.enter_context(decompress(stream))
            if seekable and stream is not stored:
                packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, stream)
                stream.seek(0)
            yield stream

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces that may end anywhere, without a byte-order mark and with LF line breaks."""
        with self.open() as stream:
            text, line = self._as_text(stream), self.first_line
            # json.detect_encoding gets the byte order wrong if a file without a mark starts with a character such as
            # U+4E00. Each line feed then reads as U+0A00, which is no character.
            faults = "\0\u0a00" if text.encoding in ("utf-16-le", "utf-16-be") else "\0"
            try:
                piece = text.read(PIECE_SIZE).lstrip("\ufeff")
                while piece:
                    if found := [piece.index(fault) for fault in faults if fault in piece]:
                        *above, before = piece[: min(found)].split("\n")
                        line += len(above)
                        where = f"after {before[-30:]!r}" if before else "at the start of the line"
                        encoding = text.encoding.removesuffix("-sig").upper()
                        raise UnicodeError(f"the bytes {where} are not {encoding} text")
                    yield piece
                    line += piece.count("\n")
                    piece = text.read(PIECE_SIZE)
            except UnicodeError as error:  # The decoder raises it too, if it needs a byte-order mark.
                raise error_at(self, line, f"{error}. {_ENCODING_REMEDY}") from error

    def lines(self) -> Iterator[str]:
        """Yield each line with its line feed. Unlike str.splitlines, this splits at no other character."""
        rest, line = "", 1
        for piece in self.pieces():
            parts = piece.split("\n")
            parts[0] = rest + parts[0]
            if len(parts[0]) > MAX_ROW_SIZE:
                raise error_at(self, line, too_long("Divide it into several lines."))
            rest = parts.pop()
            yield from [part + "\n" for part in parts]
            line += len(parts)
        if rest:
            yield rest

    def members(self, kind: str) -> list["File"]:
        """Return the files of this kind in a zip archive, or just this file if it is not one."""
        if self.member:
            return [self]
        with self._stored() as stream:
            if stream.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
                return [self]
            names = sorted(entry.filename for entry in zipfile.ZipFile(stream).infolist() if not entry.is_dir())
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UserError(f"{self} is {_OFFICE}")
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

    def _as_text(self, stream: IO[bytes]) -> io.TextIOWrapper:
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        start = buffered.peek()
        for magic, what in _OTHER_FORMATS.items():
            if re.match(magic, start):
                raise UserError(f"{self} is {what}")
        detected = json.detect_encoding(start)
        has_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
        return io.TextIOWrapper(buffered, detected if has_mark else self.encoding or detected, errors="infctx.nul")

    @contextmanager
    def _stored(self) -> Iterator[IO[bytes]]:
        try:
            with self.open_stored() as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
            raise UserError(
                f"{self} cannot be read: {error}\nIf it is damaged or incomplete, copy or download it again."
            ) from error


def extension(name: str | PurePath) -> str:
    """Return the lowercase extension without that of any compression: .jsonl for a.JSONL.gz."""
    path = PurePath(str(name).lower())
    return path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix


def is_of_kind(name: str | PurePath, kind: str) -> bool:
    return extension(name) in EXTENSIONS[kind] and PurePath(name).name.lower() != "readme.md"


def kind_of(name: str | PurePath) -> str | None:
    return next((kind for kind in EXTENSIONS if is_of_kind(name, kind)), None)


def listed(names: Sequence[object], limit: int = 5) -> str:
    """Join the first few names for a message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more
