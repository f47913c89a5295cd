"""Read one log: the curves in a metrics.csv or in TensorBoard's event files, and the run id beside them."""

import csv
import json
import logging
import re
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv

from infctx.errors import UserError, first_line

log = logging.getLogger(__name__)

LOSS = "train/loss"
VALIDATION_LOSS = "validation/loss"
LEARNING_RATE = "trainer/learning_rate"
GRADIENT_NORM = "train/grad_norm"
KILOTOKENS_PER_SECOND = "perf/cluster/kTokens_per_sec_step"
TOKENS = "train/tok"
METRICS = (LOSS, VALIDATION_LOSS, LEARNING_RATE, GRADIENT_NORM, KILOTOKENS_PER_SECOND, TOKENS)

CSV_FILE, EVENT_FILE_PREFIX = "metrics.csv", "events.out.tfevents."
_BLOCK_BYTES = 1 << 24
_NAME = re.compile(f"(?:.*-)?({'|'.join(METRICS)})")  # A logger may put its `prefix` and a hyphen first.

_Points = dict[str, array]
"""For each metric, its logged steps and values in turn."""


@dataclass(frozen=True)
class Curve:
    """One metric. Steps count from 1, as the progress bar does, and the validation before training has step 0."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, chosen: np.ndarray) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])


class RunRecord(NamedTuple):
    """What the `RunId` callback wrote beside a log."""

    id: str
    starts: list[str]
    """The time of each call of `fit` that led to this log's weights. The last one wrote this log."""
    resumed_at: int | None = None
    checkpoint_dir: str | None = None


@dataclass(frozen=True)
class Log:
    """What one call of `fit` logged. `path` is a CSV file, an event file, or a directory of event files."""

    path: Path

    @property
    def directory(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def is_csv(self) -> bool:
        return self.path.suffix.lower() == ".csv"

    @property
    def is_copy(self) -> bool:
        return self.is_csv and self.path.name != CSV_FILE

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.name == CSV_FILE else self.path.name

    @cached_property
    def record(self) -> RunRecord:
        """A log without a run id is a run of its own, identified by its path."""
        if not self.is_copy:
            with suppress(OSError, ValueError, KeyError, TypeError):
                saved = json.loads((self.directory / "run-id.json").read_bytes())
                return RunRecord(*(saved[name] for name in RunRecord._fields))
        return RunRecord(str(self.path), [str(self.path)])

    @property
    def start(self) -> str:
        return self.record.starts[-1]

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """A curve for each of METRICS, which may be empty. The files may still be growing."""
        points = {name: array("d") for name in METRICS}
        try:
            for file in sorted(self.path.glob(f"{EVENT_FILE_PREFIX}*")) if self.path.is_dir() else [self.path]:
                (_read_csv if self.is_csv else _read_events)(file, points)
        except OSError as error:
            raise UserError(f"Cannot read {str(self.path)!r}: {error.strerror}.") from error
        return {name: _curve(np.array(points[name])) for name in METRICS}

    @property
    def first_step(self) -> int:
        """The first step that was trained or, without a run id, the first that was logged."""
        return int(self.curves[LOSS].steps[0]) if self.record.resumed_at is None else self.record.resumed_at + 1

    @property
    def last_step(self) -> int:
        return int(self.curves[LOSS].steps[-1])

    @property
    def interval(self) -> int:
        """`log_every_n_steps`, as far as the log shows it."""
        steps = self.curves[LOSS].steps
        return int(steps[1] - steps[0] if len(steps) > 1 else steps[0])

    @property
    def is_resumed(self) -> bool:
        return self.first_step > (self.interval if self.record.resumed_at is None else 1)


def _curve(points: np.ndarray) -> Curve:
    """Where the steps go back, later points replace earlier ones."""
    steps = points[::2].astype(np.int64) + 1  # The logs count from 0.
    kept = np.ones(len(steps), bool)
    kept[:-1] = steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:]
    return Curve(steps, points[1::2])[kept]


def _read_csv(file: Path, points: _Points) -> None:
    broken_rows = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        broken_rows.append(row.text)
        return "skip"

    with file.open("rb") as content:
        heading = content.readline(1 << 20)
        if not heading.endswith(b"\n") and file.name == CSV_FILE:
            return
        try:
            header = next(csv.reader([heading.decode("utf-8-sig")]), [])
            if "step" not in header:
                raise ValueError("it has no column `step`")
            columns = {match[1]: column for column in header if (match := _NAME.fullmatch(column))}
            types = dict.fromkeys(["step", *columns.values()], pyarrow.float64())
            options = (
                pyarrow.csv.ReadOptions(column_names=header, use_threads=False),
                pyarrow.csv.ParseOptions(invalid_row_handler=skip),
                # By default `nan` would count as not logged.
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
            )
            # A last line without a line break is still being written, and may stop in the middle of a number.
            while lines := (content.read(_BLOCK_BYTES) + content.readline()).rpartition(b"\n")[0]:
                table = pyarrow.csv.read_csv(pyarrow.BufferReader(lines + b"\n"), *options)
                for name, column in columns.items():
                    logged = table.select(["step", column]).drop_null()
                    points[name].frombytes(np.column_stack(logged.columns).tobytes())
        except (ValueError, csv.Error) as error:
            raise UserError(f"{str(file)!r} is damaged, or is not a run's {CSV_FILE}: {first_line(error)}.") from error
    if broken_rows:
        log.warning(f"{len(broken_rows):,} damaged row(s) of {str(file)!r} are left out.")


def _read_events(file: Path, points: _Points) -> None:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise UserError(f"{str(file)!r} is a TensorBoard log. To read it, run: pip install tensorboard") from error

    is_wanted = re.compile("|".join(METRICS).encode()).search
    try:
        for event in map(Event.FromString, filter(is_wanted, _records(file))):
            for scalar in event.summary.value:
                if (match := _NAME.fullmatch(scalar.tag)) and scalar.HasField("simple_value"):
                    points[match[1]].extend((event.step, scalar.simple_value))
    except DecodeError:
        log.warning(f"{str(file)!r} is damaged, so only its first part is drawn.")


def _records(file: Path) -> Iterator[bytes]:
    """Yield an event file's records. This skips their checksums, which TensorBoard verifies in slow Python."""
    left = file.stat().st_size
    with file.open("rb") as content:
        while len(head := content.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", head)
            if (left := left - length - 16) < 0:  # Still being written.
                return
            yield content.read(length + 4)[:length]
