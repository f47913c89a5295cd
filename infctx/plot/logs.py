"""The curves in a metrics.csv, a TensorBoard event file or a wandb file, which may still be growing."""

import csv
import logging
import re
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from infctx.errors import UserError
from infctx.plot.wandb_file import WANDB_SUFFIX, read_history

log = logging.getLogger(__name__)

LOSS = "train/loss"
VALIDATION_LOSS = "validation/loss"
RATE = "trainer/learning_rate"
GRADIENT_NORM = "train/grad_norm"
KILOTOKENS_PER_SECOND = "perf/cluster/kTokens_per_sec_step"
TOKENS = "train/tok"
KILOTOKENS_SINCE_START = "perf/cluster/kTokens_total"
METRICS = (LOSS, VALIDATION_LOSS, RATE, GRADIENT_NORM, KILOTOKENS_PER_SECOND, TOKENS, KILOTOKENS_SINCE_START)

CSV_FILE, EVENT_FILE_PREFIX = "metrics.csv", "events.out.tfevents."
_BLOCK_BYTES = 1 << 24
# A logger's `prefix` comes before the name, with a hyphen.
_NAME = re.compile(f"(?:.*-)?({'|'.join(METRICS)})")


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    """Rising, and counted from 1 as the progress bar does. The logs count from 0."""
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])

    def at(self, step: int) -> float:
        """NaN if the step was not logged."""
        index = np.searchsorted(self.steps, step)
        return float(self.values[index]) if index < len(self) and self.steps[index] == step else np.nan


Curves = dict[str, Curve]
"""One for each of METRICS, perhaps empty."""


def is_log(file: Path) -> bool:
    return file.suffix.lower() in (".csv", WANDB_SUFFIX) or file.name.startswith(EVENT_FILE_PREFIX)


def read_curves(file: Path) -> Curves:
    steps, values = {name: array("d") for name in METRICS}, {name: array("d") for name in METRICS}
    read = _read_events if file.name.startswith(EVENT_FILE_PREFIX) else _read_csv
    read = _read_wandb if file.suffix == WANDB_SUFFIX else read
    try:
        read(file, steps, values)
    except OSError as error:
        raise UserError(f"Cannot read {str(file)!r}: {error.strerror}.") from error
    return {name: _curve(np.array(steps[name]), np.array(values[name])) for name in METRICS}


def _curve(logged_steps: np.ndarray, values: np.ndarray) -> Curve:
    """Where the steps go back, the later rows win."""
    steps = logged_steps.astype(np.int64) + 1
    stands = np.ones(len(steps), bool)
    stands[:-1] = steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:]
    return Curve(steps, values)[stands]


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
            # A last line without its end is still being written, and may stop in the middle of a number.
            while lines := (content.read(_BLOCK_BYTES) + content.readline()).rpartition(b"\n")[0]:
                table = pyarrow.csv.read_csv(pyarrow.BufferReader(lines + b"\n"), *options)
                for name, column in columns.items():
                    logged = table.select(["step", column]).drop_null()
                    steps[name].frombytes(logged["step"].to_numpy().tobytes())
                    values[name].frombytes(logged[column].to_numpy().tobytes())
        except (ValueError, csv.Error) as error:
            cause = ascii(str(error))[1:-1][:200]
            raise UserError(f"{str(file)!r} is damaged, or is no {CSV_FILE} of a run: {cause}.") from error
    if broken_rows:
        log.warning(f"{len(broken_rows):,} damaged row(s) of {str(file)!r} are left out.")


def _read_wandb(file: Path, steps: dict[str, array], values: dict[str, array]) -> None:
    for name, step, value in read_history(file, _NAME):
        steps[name].append(step)
        values[name].append(value)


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
    """Each is its length, a checksum, its bytes and a checksum. TensorBoard's reader checks those in slow Python."""
    left = file.stat().st_size
    with file.open("rb") as content:
        while len(head := content.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", head)
            if (left := left - length - 16) < 0:  # Still being written.
                return
            yield content.read(length + 4)[:length]
