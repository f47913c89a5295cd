"""Read one log: the curves in a metrics.csv or in TensorBoard's event files, and the run id beside them."""

import csv
import json
import logging
import re
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv

from infctx.errors import UserError

log = logging.getLogger(__name__)

LOSS = "train/loss"
VALIDATION_LOSS = "validation/loss"
LEARNING_RATE = "trainer/learning_rate"
GRADIENT_NORM = "train/grad_norm"
KILOTOKENS_PER_SECOND = "perf/cluster/kTokens_per_sec_step"
TOKENS = "train/tok"
METRICS = (LOSS, VALIDATION_LOSS, LEARNING_RATE, GRADIENT_NORM, KILOTOKENS_PER_SECOND, TOKENS)

CSV_FILE, EVENT_FILE_PREFIX = "metrics.csv", "events.out.tfevents."
_RUN_ID_FILE = "run-id.json"
_BLOCK_BYTES = 1 << 24
_NAME = re.compile(f"(?:.*-)?({'|'.join(METRICS)})")  # A logger may put its `prefix` and a hyphen first.


@dataclass(frozen=True)
class Curve:
    """The logged values of one metric. Steps count from 1 as the progress bar does; the logs count from 0.

    The validation before training has step 0 here, and -1 in the logs.
    """

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])


class RunRecord(NamedTuple):
    """What the `RunId` callback wrote beside a log."""

    id: str
    starts: list[str]
    """The time of each call of `fit` that led to this log's weights. The last one wrote this log."""
    resumed_at: int
    checkpoint_dir: str | None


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
    def name(self) -> str:
        return self.path.parent.name if self.path.name == CSV_FILE else self.path.name

    @cached_property
    def record(self) -> RunRecord | None:
        """The run id, or None for a log without one. A CSV file under another name is a copy, and has none."""
        if self.is_csv and self.path.name != CSV_FILE:
            return None
        try:
            saved = json.loads((self.directory / _RUN_ID_FILE).read_bytes())
            return RunRecord(*(saved[name] for name in RunRecord._fields))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """A curve for each of METRICS, which may be empty. The files may still be growing."""
        steps, values = {name: array("d") for name in METRICS}, {name: array("d") for name in METRICS}
        read = _read_csv if self.is_csv else _read_events
        try:
            for file in sorted(self.path.glob(f"{EVENT_FILE_PREFIX}*")) if self.path.is_dir() else [self.path]:
                read(file, steps, values)
        except OSError as error:
            raise UserError(f"Cannot read {str(self.path)!r}: {error.strerror}.") from error
        return {name: _curve(np.array(steps[name]), np.array(values[name])) for name in METRICS}

    @property
    def first_step(self) -> int:
        """The first step that was trained or, without a run id, the first that was logged."""
        return self.record.resumed_at + 1 if self.record else int(self.curves[LOSS].steps[0])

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
        return self.first_step > (1 if self.record else self.interval)


def _curve(logged_steps: np.ndarray, values: np.ndarray) -> Curve:
    """Return the curve of these rows. Where the steps go back, later rows replace earlier ones."""
    steps = logged_steps.astype(np.int64) + 1
    kept = np.ones(len(steps), bool)
    kept[:-1] = steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:]
    return Curve(steps, values)[kept]


def _read_csv(file: Path, steps: dict[str, array], values: dict[str, array]) -> None:
    broken_rows = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        broken_rows.append(row.text)
        return "skip"

    with file.open("rb") as content:
        first_line = content.readline(1 << 20)
        if not first_line.endswith(b"\n") and file.name == CSV_FILE:
            return
        try:
            header = next(csv.reader([first_line.decode("utf-8-sig")]), [])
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
                    steps[name].frombytes(logged["step"].to_numpy().tobytes())
                    values[name].frombytes(logged[column].to_numpy().tobytes())
        except (ValueError, csv.Error) as error:
            cause = ascii(str(error))[1:-1][:200]
            raise UserError(f"{str(file)!r} is damaged, or is not a run's {CSV_FILE}: {cause}.") from error
    if broken_rows:
        log.warning(f"{len(broken_rows):,} damaged row(s) of {str(file)!r} are left out.")


def _read_events(file: Path, steps: dict[str, array], values: dict[str, array]) -> None:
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
                    steps[match[1]].append(event.step)
                    values[match[1]].append(scalar.simple_value)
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
