"""A text file as one row, or as a row for each line or paragraph."""

from collections.abc import Iterator
from functools import partial

from infctx.data.sources import row as readers
from infctx.data.sources.decoding import blocks, lines
from infctx.data.sources.files import File
from infctx.data.sources.long_text import LongText
from infctx.data.sources.row import Row, line_error, too_long

_LONG_FROM = 1 << 20


def read_whole(file: File) -> Iterator[Row]:
    yield Row({"text": _whole(file)}, str(file), 1)


def read_lines(file: File) -> Iterator[Row]:
    name = str(file)
    for number, line in enumerate(lines(file), start=1):
        yield Row({"text": line.removesuffix("\n")}, name, number)


def read_paragraphs(file: File) -> Iterator[Row]:
    paragraph: list[str] = []
    first = size = 0
    for number, line in enumerate(lines(file), start=1):
        if not line.isspace():
            if not paragraph:
                first, size = number, 0
            paragraph.append(line)
            size += len(line)
            if size > readers.MAX_ROW_SIZE:
                raise line_error(file, first, f"{too_long()} Divide it with blank lines, or leave out sample_by.")
        elif paragraph:
            yield Row({"text": "".join(paragraph).removesuffix("\n")}, str(file), first)
            paragraph = []
    if paragraph:
        yield Row({"text": "".join(paragraph).removesuffix("\n")}, str(file), first)


def _whole(file: File) -> str | LongText:
    # The size on disk says nothing about a compressed file, so the text itself is measured.
    text = ""
    for block in blocks(file):
        text += block
        if len(text) > _LONG_FROM:
            return LongText(partial(blocks, file))
    return text
