"""How `prepare` scales with the corpus, and how near it comes to the bare tokenizer.

python benchmarks/prepare.py [--tokenizer world] [--megabytes 20 200] [--json-rows CHARACTERS]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from infctx.config.data import DataOptions
from infctx.data.prepare import prepare_data
from infctx.tokenizer import load_tokenizer

DOCUMENT_BYTES = 100_000
BATCH = 40


def documents(megabytes: float) -> Iterator[str]:
    """English from the Python reference, its paragraphs drawn at random."""
    paragraphs, rng = "\n\n".join(topics.values()).split("\n\n"), random.Random(0)
    for _ in range(int(megabytes * 1e6 / DOCUMENT_BYTES)):
        yield "\n\n".join(rng.choices(paragraphs, k=DOCUMENT_BYTES // 50))[:DOCUMENT_BYTES]


def rows(text: str, size: int | None) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)] if size else [text]


def write_corpus(directory: Path, megabytes: float, one_file: bool, row_size: int | None = None) -> None:
    directory.mkdir()
    for number, text in enumerate(documents(megabytes)):
        name = f"{0 if one_file else number:05}.{'jsonl' if row_size else 'txt'}"
        with (directory / name).open("a", encoding="utf-8") as file:
            file.writelines([json.dumps({"text": row}) + "\n" for row in rows(text, row_size)] if row_size else [text])


def bare_seconds(name: str, megabytes: float, row_size: int | None = None) -> float:
    """The tokenizer's library alone, on batches that are already in memory. As in `prepare`, loading it counts."""
    texts = [row for text in documents(megabytes) for row in rows(text, row_size)]
    batch = max(1, BATCH * DOCUMENT_BYTES // (row_size or DOCUMENT_BYTES))
    start = time.perf_counter()
    if name == "world":
        from pyrwkv_tokenizer import RWKVTokenizer

        encode = RWKVTokenizer().encode_batch
    else:
        encode = load_tokenizer(name).encode_batch
    for first in range(0, len(texts), batch):
        encode(texts[first : first + batch])
    return time.perf_counter() - start


def timed_prepare(directory: str, name: str, source: str = "text") -> None:
    """Prints the seconds, and the main process's peak memory without mapped files (Linux only)."""
    peak = 0

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    prepare_data(
        DataOptions(data_path=f"{directory}/built", source=source, source_data_dir=f"{directory}/text", tokenizer=name),
        None,
    )
    print(json.dumps([time.perf_counter() - start, peak / 1e6]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="world")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 200])
    parser.add_argument("--json-rows", type=int, metavar="CHARACTERS", help="JSON Lines with rows of this length")
    parser.add_argument("--source", default="text", help=argparse.SUPPRESS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    if args.child:
        return timed_prepare(args.child, args.tokenizer, args.source)
    load_tokenizer(args.tokenizer).encode("a")  # Downloading or compiling it happens once per machine.
    print(
        "| MB | Files | Seconds | Seconds per 100 MB | Share of the bare rate | Peak memory, MB |\n" + "|---" * 6 + "|"
    )
    for megabytes in args.megabytes:
        for one_file in (False, True):
            with tempfile.TemporaryDirectory() as directory:
                write_corpus(Path(directory, "text"), megabytes, one_file, args.json_rows)
                before = bare_seconds(args.tokenizer, megabytes, args.json_rows)
                command = [sys.executable, __file__, "--child", directory, "--tokenizer", args.tokenizer]
                command += ["--source", "json" if args.json_rows else "text"]
                seconds, memory = json.loads(subprocess.check_output(command))
                bare = (before + bare_seconds(args.tokenizer, megabytes, args.json_rows)) / 2
            cells = (
                f"{megabytes:g}",
                "one" if one_file else "many",
                f"{seconds:.1f}",
                f"{100 * seconds / megabytes:.1f}",
            )
            print(f"| {' | '.join(cells)} | {bare / seconds:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
