"""How one rank's CPU time for a stream falls with the number of ranks, and what resuming costs.

python -m benchmarks.streaming [--tokenizer world] [--megabytes 20] [--json-rows 2000] [--ranks 1 2 8]

Rank 0 runs alone, and unpickles what the others would send. The network's time does not count.
"""

import argparse
import pickle
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.prepare import write_corpus
from infctx.config.data import DataOptions
from infctx.data.parallel import Ranks
from infctx.data.streaming import StreamedData
from infctx.data.types import Item, Sample


class Recorder(Ranks):
    """A single rank that keeps the result of each block."""

    def __init__(self) -> None:
        self.sent: list[bytes] = []

    def gather(self, own: Item) -> list[Item]:
        self.sent.append(pickle.dumps(own))
        return [own]


class FirstRank(Ranks):
    def __init__(self, size: int, sent: list[bytes]) -> None:
        self.size, self._sent = size, iter(sent)

    def gather(self, own: Item) -> list[Item]:
        return [own, *map(pickle.loads, list(islice(self._sent, self.size))[1:])]


def seconds(samples: Iterator[Sample], count: int) -> float:
    start = time.process_time()
    deque(islice(samples, count), 0)
    return time.process_time() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="world")
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--json-rows", type=int, default=2000, metavar="CHARACTERS")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 8])
    parser.add_argument("--shuffle-rows", type=int, default=100)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        write_corpus(source := Path(directory, "rows"), args.megabytes, True, args.json_rows)
        options = DataOptions(
            source="json",
            source_data_dir=str(source),
            tokenizer=args.tokenizer,
            streaming=True,
            streaming_shuffle_rows=args.shuffle_rows,
        )
        data, recorder = StreamedData(options, None), Recorder()
        count = (source / "00000.jsonl").read_bytes().count(b"\n") - args.shuffle_rows
        seconds(data.samples(1, 0, ranks=recorder), count)
        position = data.position
        for size in args.ranks:
            spent = min(seconds(data.samples(1, 0, ranks=FirstRank(size, recorder.sent)), count) for _ in range(3))
            print(f"{count:,} samples, on one of {size} ranks: {spent:.3f} s")
        for label, start in (("with", position), ("without", None)):
            print(f"Resuming after them, {label} a position: {seconds(data.samples(1, count, start), 1):.3f} s")


if __name__ == "__main__":
    main()
