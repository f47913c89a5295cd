"""Read CSV and TSV as rows with `csv.reader`, after finding the delimiter and the header.

The delimiter is the candidate that gives the header the most known column names, or else the most columns.
`csv.Sniffer` would take the comma of a header such as `id;notes, misc;text`.
"""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, Literal

from infctx.data.sources.files import File, extension
from infctx.data.sources.row import MAX_ROW_SIZE, Row, error_at, plain, repeated, too_long

IS_QUOTED = {"minimal": True, "0": True, "none": False, "3": False}  # The numbers are those that pandas takes.
TAB_NAMES = ("\\t", "tab")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udfff"  # A lone surrogate, which decoded text never holds.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)
_MAX_TITLE_LINES = 5
_MAX_HEADER_SIZE = 100_000
_SETTING = "data.source_dataset_params"


def read_csv(file: File, known: frozenset[str], parameters: dict[str, Any], prefer_tabs: bool) -> Iterator[Row]:
    rest, names = file.lines(), parameters.get("column_names")
    head = _head(rest)
    usual = "\t" if prefer_tabs or extension(str(file)) == ".tsv" else ","
    delimiter, skipped = _layout(file, head, known, parameters, usual)
    spaced = [_is_spaced(_split(line, delimiter)) for line in head[skipped:] if not _is_blank(line)]
    skip_spaces = parameters.get("skipinitialspace", not names and any(spaced[1:]) and spaced[0])
    is_quoted = IS_QUOTED.get(str(parameters.get("quoting", "")).lower())
    records = _records(file, chain(head[skipped:], rest), skipped + 1, delimiter, is_quoted, skip_spaces)
    line, header = (1, names) if names else next(records, (1, []))
    if twice := repeated(name for name in header if name.strip()):
        raise error_at(file, line, f"the column {twice!r} appears twice. Rename or remove one.")
    # An unnamed first column is a row number. An unnamed later one may be the rest of a cell that lacks its quotes.
    unnamed = [index for index, name in enumerate(header) if index and not name.strip()]
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    name, copies = str(file), 0
    for line, cells in records:
        row = Row({column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}, name, line)
        if len(cells) != len(header) and (len(cells) < width or "".join(cells[len(header) :]).strip()):
            raise row.error(
                f"the row has {len(cells)} cell(s), but the header names {len(header)}: {str(header)[:200]}.\n"
                f"The first line must name the columns, and a cell with {delimiter!r} or a line break needs double "
                f'quotes. For another separator, set {_SETTING}: {{delimiter: ";"}}.'
            )
        if delimiter == "\t" and is_quoted is None:
            _refuse_ambiguous_quotes(row, cells)
        if width > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]:
            copies += 1
            continue
        for index in [index for index in unnamed if index < len(cells) and cells[index].strip()]:
            if plain(header[index - 1]) in known:
                raise row.error(
                    f"a column with no name holds {cells[index][:40]!r}, which may be the rest of "
                    f"{header[index - 1]!r}.\nPut that cell in double quotes, or give the column a name such as notes."
                )
            file.warn(f"{row.place}: a column with no name holds text. Such columns are not read.")
            unnamed.remove(index)
        yield row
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


def _layout(
    file: File, head: list[str], known: frozenset[str], parameters: dict[str, Any], usual: str
) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header."""
    filled = [number for number, line in enumerate(head) if not _is_blank(line)]
    stated, start = parameters.get("delimiter", parameters.get("sep")), 0
    stated = "\t" if stated in TAB_NAMES else stated
    if filled and (announced := _SEP_LINE.fullmatch(head[filled[0]])):
        stated, start = stated or announced[1], filled.pop(0) + 1
    candidates = stated or usual + _SEPARATORS
    if not filled:
        return candidates[0], start
    if names := parameters.get("column_names"):
        fitting = (each for each in candidates if len(_split(head[filled[0]], each)) == len(names))
        return stated or (_NO_SEPARATOR if len(names) == 1 else next(fitting, usual)), start

    def score(number: int, delimiter: str) -> tuple[int, int]:
        cells = _split(head[number], delimiter)
        return sum(plain(cell) in known for cell in cells), len(cells)

    header = filled[0]
    best = {number: max(candidates, key=partial(score, number)) for number in filled[: _MAX_TITLE_LINES + 1]}
    counts = {number: score(number, delimiter)[0] for number, delimiter in best.items()}
    for number, count in counts.items():
        width = _filled_cells(head[number], best[number])
        is_one_word_title = width == 1 and max(counts.values()) > 1
        if count and not is_one_word_title:
            titles = [head[above] for above in filled if above < number]
            # A full line above may be a header with unknown names, and this one a row that holds the word "input".
            if titles and (count > 1 or all(_filled_cells(title, best[number]) < max(2, width) for title in titles)):
                shown = ", ".join(repr(title.strip()[:60]) for title in titles)
                file.warn(f"{file}: line {number + 1} names the columns. Skipped as a title above it: {shown}.")
                header = number
            break
    # With a single column there is nothing to separate, and programs differ in which characters they quote.
    is_single = not stated and len(_split(head[header], best[header])) == 1 and head[header].count('"') % 2 == 0
    return _NO_SEPARATOR if is_single else best[header], header


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_MAX_HEADER_SIZE]], delimiter=delimiter), [])


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _split(line, delimiter))


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_blank(line: str) -> bool:
    return not line.strip(f'{_SEPARATORS}" \n')


def _records(
    file: File, text: Iterator[str], first: int, delimiter: str, is_quoted: bool | None, skip_spaces: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record that is not blank."""
    csv.field_size_limit(2**31 - 1)  # The default, 128 KiB, is less than one long document.
    line, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for piece in text:
            if delimiter == _NO_SEPARATOR and not size and piece[0] != '"' and ("," in piece or "\t" in piece):
                message = "the file has one column, so commas and tabs are read as its text."
                file.warn(f"{file}, line {line}: {message}", topic=str(file))
            if (size := size + len(piece)) > MAX_ROW_SIZE:
                raise error_at(file, line, too_long("Look for a quote that is not closed, or divide the row."))
            yield piece

    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_quoted is False else csv.QUOTE_MINIMAL
    reader = csv.reader(measured(), delimiter=delimiter, strict=True, skipinitialspace=skip_spaces, quoting=quoting)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        problem = (
            "a quote in this row is not closed, or text follows its closing quote.\n"
            f'Close it, and write a quote within a cell as "". If quotes are plain text in this file, set {_SETTING}: '
            '{quoting: none}; for another separator, {delimiter: ";"}.'
        )
        raise error_at(file, line, problem) from error


def _refuse_ambiguous_quotes(row: Row, cells: list[str]) -> None:
    """Raise if this record may be several rows. Many TSV files use no quoting, and two stray quotes would join rows."""
    text = "".join(cells)
    if "\t" in text and text.count("\t") == text.count("\n") * (len(cells) - 1):
        lines = text.count("\n") + 1
        raise row.error(
            f"this may be one row with a quoted cell, or {lines} rows with quotes as plain text.\n"
            f"Set {_SETTING}: {{quoting: minimal}} for the first, or {{quoting: none}} for the second."
        )
