"""Whether `check` can afford to build the data, and the rows that it shows."""

from itertools import chain
from typing import Any

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.load import read_config
from infctx.console import printable, without_warnings
from infctx.data.datapack.config import read_datapack
from infctx.data.prepare import holds_data_of, needs_building
from infctx.data.preview import first_rows, legend, render, render_answers
from infctx.data.resumed import ResumedRun
from infctx.data.sources.open import open_source
from infctx.data.store.dataset import holds_dataset
from infctx.data.store.directory import is_remote, local_directory
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError, first_line
from infctx.tokenizer import Tokenizer, load_tokenizer, tokenizer_of_size

_MOST_BYTES_TO_BUILD = 50e6
_ROWS, _TOKENS = 2, 120
_UNKNOWN = "Nothing says which tokenizer made these ids, so no rows are shown."


@without_warnings()  # Loading the data shows the same warnings later.
def slow_source(options: DataOptions, vocab_size: int, resumed: ResumedRun | None) -> DataOptions | None:
    """Return the first source that is yet to be built, if building them all would take more than seconds."""
    parts, place = [options], options
    if options.datapack_config_path:
        datapack = read_datapack(read_config(options.datapack_config_path))
        mix = place = datapack.options
        is_settled = is_remote(mix.data_path) or (options.skip_datapath_setup and holds_dataset(local_directory(mix)))
        parts = [] if is_settled else [entry.options for entry in datapack.entries]
    if resumed and resumed.trains and not is_remote(place.data_path) and holds_data_of(resumed, local_directory(place)):
        return None  # The run opens that data, or stops.
    unbuilt = [part for part in parts if not is_remote(part.data_path) and needs_building(part, vocab_size)]
    files = [open_source(part, streaming=True).files for part in unbuilt]  # A dataset on the hub has none yet.
    is_quick = all(files) and sum(file.stat().st_size for file in chain(*files)) <= _MOST_BYTES_TO_BUILD
    return None if is_quick else unbuilt[0]


def saved_rows(data: PreparedData, options: DataOptions, vocab_size: int, color: bool) -> str:
    """Render a few saved rows. Training needs no tokenizer for them, so a missing one is no failure."""
    if (name := data.tokenizer or options.tokenizer) in (None, "binidx"):
        return f"{_UNKNOWN} `infctx preview` takes a guess."
    try:
        tokenizer = load_tokenizer(str(name), auto_tokenizer=options.autoTokenizer)
    except UserError as error:
        return f"No rows are shown, since that needs their tokenizer. {first_line(error)}"
    chosen = np.unique(np.linspace(0, len(data.train) - 1, _ROWS, dtype=int))
    return _rendered([data.train[int(row)] for row in chosen], tokenizer, vocab_size, color, options)


def source_rows(options: DataOptions, vocab_size: int, color: bool) -> str:
    if options.tokenizer == "binidx" and not tokenizer_of_size(vocab_size):
        return _UNKNOWN
    rows, tokenizer, stats = first_rows(options, vocab_size, _ROWS)
    if not rows:
        raise UserError(f"No row is left to train on: {stats.summary()}. Change the setting named.")
    if (largest := max(int(row.tokens.max()) for row in rows)) >= vocab_size:
        raise UserError(f"The rows hold token {largest}, and the model has {vocab_size}. Check data.tokenizer.")
    omissions = f"\n\nOn the way to these rows: {stats.summary()}." if stats.has_omissions else ""
    return _rendered(rows, tokenizer, vocab_size, color, options) + printable(omissions)


def _rendered(rows: list[Any], tokenizer: Tokenizer, vocab_size: int, color: bool, options: DataOptions) -> str:
    show = render_answers if options.preference_rows else render
    sizes = f"The {tokenizer.name} tokenizer has {tokenizer.vocab_size:,} tokens, and the model {vocab_size:,}."
    return "\n".join([sizes, legend(color), *(f"\n{show(row, tokenizer, color, _TOKENS)}" for row in rows)])
