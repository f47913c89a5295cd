"""A file's bytes to text, in blocks or in lines."""

import codecs
import io
import re
from collections.abc import Iterator

from infctx.data.sources import row as readers
from infctx.data.sources.files import File
from infctx.data.sources.row import line_error, too_long
from infctx.errors import UserError

BLOCK_SIZE = 1 << 18

_SAMPLE_SIZE = 4096
# UTF-32 comes first, because its mark starts like that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_OTHER_FORMATS = {
    rb"PAR1\x15": "a Parquet file. Set `source: parquet`.",
    rb"MMIDIDX\x00": "a binidx index. Set `source: binidx`.",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet or an office document. Save it as CSV or as plain text.",
    rb"%PDF-\d|\{\\rtf1": "a PDF or rich-text document. Save it as plain text.",
    rb"(?s:.{257})ustar(\x00|  \x00)|7z\xbc\xaf|Rar!\x1a|PK\x03\x04": "an archive. Unpack it first.",
    rb"version https://git-lfs\S+\s+oid ": "only a Git LFS pointer to the data. Fetch the data with `git lfs pull`.",
}
_REMEDY = (
    "Save the file as plain text in UTF-8, or name its encoding, as in data.source_dataset_params: {encoding: cp1252}."
)


def blocks(file: File) -> Iterator[str]:
    """The file's text, without a byte-order mark and with each line break as a line feed."""
    with file.open() as stream:
        data = stream.read(_SAMPLE_SIZE)
        for signature, what in _OTHER_FORMATS.items():
            if re.match(signature, data):
                raise UserError(f"{file} is {what}")
        encoding = _encoding(data, file.encoding)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        line, at_start = 1, True
        while True:
            try:
                block = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(encoding, "replace").count("\n")
                raise _not_text(file, line, error.object[error.start], encoding) from error
            except UnicodeError as error:
                raise line_error(file, line, f"{error}. {_REMEDY}") from error
            if (position := block.find("\0")) >= 0:
                raise _not_text(file, line + block.count("\n", 0, position), 0, encoding)
            if at_start:
                block, at_start = block.lstrip("\ufeff"), False
            if block:
                line += block.count("\n")
                yield block
            if not data:
                return
            data = stream.read(BLOCK_SIZE)


def lines(file: File) -> Iterator[str]:
    """Each line with its line feed. Unlike str.splitlines, this breaks nowhere else."""
    unfinished: list[str] = []
    size, line = 0, 1
    for block in blocks(file):
        *ends, rest = block.split("\n")
        if size + len(ends[0] if ends else rest) > readers.MAX_ROW_SIZE:
            raise line_error(file, line, f"{too_long()} Divide it into several lines.")
        if ends:
            ends[0] = "".join([*unfinished, ends[0]])
            unfinished, size, line = [], 0, line + len(ends)
            for end in ends:
                yield end + "\n"
        unfinished.append(rest)
        size += len(rest)
    if last := "".join(unfinished):
        yield last


def _encoding(start: bytes, stated: str | None) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
    if marked or stated:
        return str(marked or stated)
    fitting = [encoding for encoding in ("utf-16-le", "utf-16-be") if b"\0" in start and _fits(start, encoding)]
    return fitting[0] if len(fitting) == 1 else "utf-8"


def _fits(start: bytes, encoding: str) -> bool:
    """Nearly any bytes decode as UTF-16, so it takes more: mostly ASCII, or lines that cannot be UTF-8."""
    text = codecs.getincrementaldecoder(encoding)("replace").decode(start)
    if _NOT_TEXT.search(text):
        return False
    if len(text.encode("ascii", "ignore")) > max(1, len(text) / 2):
        return True
    as_utf8 = codecs.getincrementaldecoder("utf-8")("replace").decode(start.replace(b"\0", b""))
    return "\n" in text and bool(_NOT_TEXT.search(as_utf8))


def _not_text(file: File, line: int, byte: int, encoding: str) -> UserError:
    return line_error(file, line, f"the byte 0x{byte:02x} is not {encoding.upper()} text. {_REMEDY}")
