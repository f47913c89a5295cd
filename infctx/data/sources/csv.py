"""Read CSV and TSV as rows with `csv.reader`, after finding the delimiter and the header.

The delimiter is the candidate that gives the header the most known column names, or else the most columns.
`csv.Sniffer` would take the comma of a header such as `id;notes, misc;text`.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from infctx.data.sources.files import File, extension
from infctx.data.sources.row import MAX_ROW_SIZE, Row, column_key, line_error, repeated, too_long

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udfff"  # A lone surrogate, which decoded text never holds.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)
_MAX_TITLE_LINES = 5
_MAX_HEADER_SIZE = 100_000
_SETTING = "data.source_dataset_params"


@dataclass(frozen=True)
class CsvSettings:
    known: frozenset[str] = frozenset()
    """Column names that a row format uses, by which the header is recognized."""
    delimiter: str | None = None
    quoted: bool | None = None
    """Whether quotes enclose cells or are plain text. None is like True, but raises if a TSV row is ambiguous."""
    column_names: tuple[str, ...] | None = None
    """The column names of a file that has no header."""
    skip_spaces: bool | None = None
    """Whether to drop spaces after a delimiter. With None they are dropped if the header and an early row have them."""
    prefer_tabs: bool = False


def read_csv(file: File, settings: CsvSettings) -> Iterator[Row]:
    rest = file.lines()
    head = _head(rest)
    delimiter, skipped = _layout(file, head, settings)
    if settings.skip_spaces is None and not settings.column_names:
        spaced = [_is_spaced(_split(line, delimiter)) for line in head[skipped:] if not _is_blank(line)]
        settings = replace(settings, skip_spaces=any(spaced[1:]) and spaced[0])
    records = _records(file, chain(head[skipped:], rest), skipped + 1, delimiter, settings)
    line, _, header = (1, 1, list(settings.column_names)) if settings.column_names else next(records, (1, 1, []))
    if twice := repeated(name for name in header if name.strip()):
        raise line_error(file, line, f"the column {twice!r} appears twice. Rename or remove one.")
    # An unnamed first column is a row number. An unnamed later one may be the rest of a cell that lacks its quotes.
    unnamed = [index for index, name in enumerate(header) if index and not name.strip()]
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    name, copies = str(file), 0
    for line, height, cells in records:
        if len(cells) != len(header) and (len(cells) < width or "".join(cells[len(header) :]).strip()):
            raise line_error(
                file,
                line,
                f"the row has {len(cells)} cell(s), but the header names {len(header)}: {str(header)[:200]}.\n"
                f"The first line must name the columns, and a cell with {delimiter!r} or a line break needs double "
                f'quotes. For another separator, set {_SETTING}: {{delimiter: ";"}}.',
            )
        if height > 1 and delimiter == "\t" and settings.quoted is None:
            _refuse_ambiguous_quotes(file, line, height, cells)
        if width > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]:
            copies += 1
            continue
        for index in [index for index in unnamed if index < len(cells) and cells[index].strip()]:
            if column_key(header[index - 1]) in settings.known:
                raise line_error(
                    file,
                    line,
                    f"a column with no name holds {cells[index][:40]!r}, which may be the rest of "
                    f"{header[index - 1]!r}.\nPut that cell in double quotes, or give the column a name such as notes.",
                )
            file.warn(f"{file}, line {line}: a column with no name holds text. Such columns are not read.")
            unnamed.remove(index)
        yield Row({column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}, name, line)
    if copies:
        file.warn(f"{file}: skipped {copies:,} line(s) that repeat the header.")


def _head(rest: Iterator[str]) -> list[str]:
    """Take enough lines to hold a `sep=` line, the titles and the header."""
    head, filled = [], 0
    for line in rest:
        head.append(line)
        filled += not _is_blank(line)
        if filled > _MAX_TITLE_LINES + 1 or len(line) > _MAX_HEADER_SIZE or len(head) > 1000:
            break
    return head


def _layout(file: File, head: list[str], settings: CsvSettings) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header."""
    filled = [number for number, line in enumerate(head) if not _is_blank(line)]
    stated, start = settings.delimiter, 0
    if filled and (announced := _SEP_LINE.fullmatch(head[filled[0]])):
        stated, start = stated or announced.group(1), filled.pop(0) + 1
    usual = "\t" if settings.prefer_tabs or extension(str(file)) == ".tsv" else ","
    candidates = stated or usual + _SEPARATORS
    if not filled:
        return candidates[0], start
    if names := settings.column_names:
        fitting = (each for each in candidates if len(_split(head[filled[0]], each)) == len(names))
        return stated or (_NO_SEPARATOR if len(names) == 1 else next(fitting, usual)), start

    def known(line: str, delimiter: str) -> int:
        return sum(column_key(cell) in settings.known for cell in _split(line, delimiter))

    def best(line: str) -> str:
        return max(candidates, key=lambda each: (known(line, each), len(_split(line, each))))

    header = filled[0]
    counts = {number: known(head[number], best(head[number])) for number in filled[: _MAX_TITLE_LINES + 1]}
    for number, count in counts.items():
        delimiter = best(head[number])
        is_one_word_title = _filled_cells(head[number], delimiter) == 1 and max(counts.values()) > 1
        if count and not is_one_word_title:
            titles = [head[above] for above in filled if above < number]
            width = max(2, _filled_cells(head[number], delimiter))
            # A full line above may be a header with unknown names, and this one a row that holds the word "input".
            if titles and (count > 1 or all(_filled_cells(title, delimiter) < width for title in titles)):
                shown = ", ".join(repr(title.strip()[:60]) for title in titles)
                file.warn(f"{file}: line {number + 1} names the columns. Skipped as a title above it: {shown}.")
                header = number
            break
    delimiter = best(head[header])
    # With a single column there is nothing to separate, and programs differ in which characters they quote.
    is_single = not stated and len(_split(head[header], delimiter)) == 1 and head[header].count('"') % 2 == 0
    return _NO_SEPARATOR if is_single else delimiter, header


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_MAX_HEADER_SIZE]], delimiter=delimiter), [])


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _split(line, delimiter))


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_blank(line: str) -> bool:
    return not line.strip(f'{_SEPARATORS}" \n')


def _records(
    file: File, text: Iterator[str], first: int, delimiter: str, settings: CsvSettings
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line number, the number of lines and the cells of each record that is not blank."""
    csv.field_size_limit(2**31 - 1)  # The default, 128 KiB, is less than one long document.
    line, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        should_warn = delimiter == _NO_SEPARATOR
        for piece in text:
            if should_warn and not size and piece[0] != '"' and ("," in piece or "\t" in piece):
                file.warn(f"{file}, line {line}: the file has one column, so commas and tabs are read as its text.")
                should_warn = False
            if (size := size + len(piece)) > MAX_ROW_SIZE:
                raise line_error(file, line, f"{too_long()} Look for a quote that is not closed, or divide the row.")
            yield piece

    reader = csv.reader(
        measured(),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=bool(settings.skip_spaces),
        quoting=csv.QUOTE_NONE if settings.quoted is False else csv.QUOTE_MINIMAL,
    )
    try:
        for cells in reader:
            following = first + reader.line_num
            if any(map(str.strip, cells)):
                yield line, following - line, cells
            line, size = following, 0
    except csv.Error as error:
        raise line_error(
            file,
            line,
            "a quote in this row is not closed, or text follows its closing quote.\n"
            f'Close it, and write a quote within a cell as "". If quotes are plain text in this file, set {_SETTING}: '
            '{quoting: none}; for another separator, {delimiter: ";"}.',
        ) from error


def _refuse_ambiguous_quotes(file: File, line: int, height: int, cells: list[str]) -> None:
    """Raise if this record may be several rows. Many TSV files use no quoting, and two stray quotes would join rows."""
    if len(cells) > 1 and sum(cell.count("\t") for cell in cells) == (height - 1) * (len(cells) - 1):
        raise line_error(
            file,
            line,
            f"this may be one row with a quoted cell, or {height} rows with quotes as plain text.\n"
            f"Set {_SETTING}: {{quoting: minimal}} for the first, or {{quoting: none}} for the second.",
        )
