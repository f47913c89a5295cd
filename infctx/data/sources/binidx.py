"""Read Megatron's binidx pairs: NAME.bin holds the token ids, and NAME.idx the size and offset of each item."""

import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from infctx.data.sources.row import MAX_ROW_SIZE, Row, Source, all_rows, error_at, too_long
from infctx.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type of an id, items, documents.
_MAGIC = b"MMIDIDX\0\0"
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_ITEMS_AT_ONCE = 1 << 16


def is_stem(path: Path) -> bool:
    """Return whether `path` names a pair without its extensions."""
    return Path(f"{path}.idx").is_file()


def binidx_source(paths: list[Path]) -> Source:
    """Each path names a pair by either of its files, or without an extension."""
    stems = [path if is_stem(path) or path.suffix not in (".idx", ".bin") else path.with_suffix("") for path in paths]
    pairs = [(Path(f"{stem}.idx"), Path(f"{stem}.bin")) for stem in dict.fromkeys(stems)]
    files = [file for pair in pairs for file in pair]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(
            f"{missing[0]} does not exist. binidx data is two files, NAME.idx and NAME.bin. "
            f"Paths are relative to {Path.cwd()}."
        )
    return Source(files, partial(all_rows, [partial(_read_pair, *pair) for pair in pairs]))


def _read_pair(index: Path, data: Path) -> Iterator[Row]:
    id_type, count = _read_header(index)
    _check_items(index, data, id_type, count)
    with data.open("rb") as stream:
        for first, sizes, _ in _items(index, count):
            for number, size in enumerate(sizes.tolist(), start=first + 1):
                ids = np.empty(size, id_type)
                if stream.readinto(ids.data) != ids.nbytes:
                    raise _damaged(data, "it became shorter while it was read")
                yield Row({"input_ids": ids}, data, number, "item")


def _read_header(index: Path) -> tuple[np.dtype, int]:
    with index.open("rb") as stream:
        header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise _damaged(index, "it does not start as a binidx index does")
    _, version, code, count, documents = _HEADER.unpack(header)
    if version != 1:
        raise _damaged(index, f"its version is {version}, and only version 1 is known")
    if code not in _ID_TYPES:
        raise _damaged(index, f"its type code {code} is not that of a whole number")
    size, expected = index.stat().st_size, _HEADER.size + 12 * count + 8 * documents
    if size != expected:
        raise _damaged(index, f"it has {size:,} bytes, but its {count:,} items need {expected:,}")
    return np.dtype(_ID_TYPES[code]), count


def _check_items(index: Path, data: Path, id_type: np.dtype, count: int) -> None:
    """Check that the items cover the data file exactly, so that no token is lost or read twice."""
    end = 0
    for first, sizes, offsets in _items(index, count):
        lengths = sizes.astype(np.int64) * id_type.itemsize
        ends = end + np.cumsum(lengths)
        if len(wrong := np.flatnonzero((sizes < 0) | (offsets != ends - lengths))):
            raise _damaged(index, f"item {first + wrong[0] + 1} does not lie right after the one before it")
        if len(long := np.flatnonzero(sizes > MAX_ROW_SIZE)):
            remedy = "Make the pair again from shorter documents."
            raise error_at(data, first + long[0] + 1, too_long(remedy, "tokens"), "item")
        end = int(ends[-1])
    if (size := data.stat().st_size) != end:
        raise _damaged(data, f"it has {size:,} bytes, but {index.name} describes {end:,}")


def _items(index: Path, count: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the index in parts: the number of the first item, the sizes and the byte offsets."""
    for first in range(0, count, _ITEMS_AT_ONCE):
        part = min(_ITEMS_AT_ONCE, count - first)
        sizes = np.fromfile(index, "<i4", part, offset=_HEADER.size + 4 * first)
        yield first, sizes, np.fromfile(index, "<i8", part, offset=_HEADER.size + 4 * count + 8 * first)


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(f"{file} cannot be read as binidx: {cause}. Copy or make both files of the pair again.")
