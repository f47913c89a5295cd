"""The file in which wandb keeps a run on this machine, online or offline. Nothing is fetched from its site."""

import json
import logging
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from infctx.errors import UserError

log = logging.getLogger(__name__)

WANDB_FOLDER, WANDB_SUFFIX = "wandb", ".wandb"
_STEP = "trainer/global_step"
# LevelDB's log format behind a mark: blocks of parts, each of which has a checksum, a length and a kind before it.
_MARK, _BLOCK_BYTES, _HEAD = b":W&B\xe1\xbe\x00", 1 << 15, struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def read_history(file: Path, wanted: re.Pattern[str]) -> Iterator[tuple[str, int, float]]:
    """The name, step and value of each logged number. The name is the first group of `wanted`."""
    for record in _records(file, warns=True):
        row = {_key(item): item.value_json for item in record.history.item}
        for key, text in row.items() if _STEP in row else ():
            if match := wanted.fullmatch(key):
                yield match[1], int(float(row[_STEP])), float(text.strip('"'))  # Some releases quote NaN.


def read_start(file: Path) -> tuple[str, dict[str, Any]]:
    """The run's name, if it was given one, and its config."""
    name = ""
    config: dict[str, Any] = {}
    for record in _records(file, warns=False):
        if record.HasField("history"):
            break
        name = name or record.run.display_name
        config |= {
            _key(item): json.loads(item.value_json) for item in (*record.run.config.update, *record.config.update)
        }
    return name, config


def _key(item: Any) -> str:
    return item.key or ".".join(item.nested_key)


def _records(file: Path, warns: bool) -> Iterator[Any]:
    try:
        from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]
    except ImportError as error:
        raise UserError(f"{str(file)!r} is a wandb log. To read it, run: pip install wandb") from error

    with file.open("rb") as content:
        block, at, parts = content.read(_BLOCK_BYTES), len(_MARK), []
        if not _MARK.startswith(block[:at]):
            raise UserError(f"{str(file)!r} is damaged, or has a format that infctx does not know.")
        while block:
            while at + _HEAD.size <= len(block):
                checksum, length, kind = _HEAD.unpack_from(block, at)
                start, at = at + _HEAD.size, at + _HEAD.size + length
                if len(block) < at <= _BLOCK_BYTES:  # Still being written.
                    return
                if zlib.crc32(block[start - 1 : at]) != checksum:
                    if warns:
                        log.warning(f"{str(file)!r} is damaged, so only its first part is drawn.")
                    return
                parts.append(block[start:at])
                if kind in (_WHOLE, _LAST):
                    yield Record.FromString(b"".join(parts))
                    parts = []
            block, at = content.read(_BLOCK_BYTES) if len(block) == _BLOCK_BYTES else b"", 0
