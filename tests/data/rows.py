"""Rows through the formats and the tokenizer alone, with no files."""

from functools import cache
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from infctx.config.data import DataOptions
from infctx.data.checks import check_columns
from infctx.data.formats.cells import Cells
from infctx.data.formats.layouts import Layouts
from infctx.data.formats.types import Conversation
from infctx.data.sources.row import Number, Source
from infctx.data.stats import DatasetStats
from infctx.data.transform import SourceRows
from infctx.errors import UserError
from infctx.tokenizer import load_tokenizer
from tests.tokenizer.test_tokenizer import save_tokenizer

WORDS = ["the", "Hello", " ", " ", "  ", "\n", "\n\n", "好", "。", "é", "👩‍👧", "User", ":", ".", "123", "'s", "a", "b"]


class Row:
    def __init__(self, cells, line=1):
        self.cells, self.line = cells, line

    def error(self, message):
        return UserError(f"line {self.line}: {message}")


def options(**keys):
    return DataOptions(data_path="unused", source="json", source_data_dir="unused", **keys)


def as_typed(value):
    """With numbers as the readers give them."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return Number(value) if type(value) in (int, float) else value


def read(cells):
    """The row as a chat, whether or not it has an answer. None if it has another layout."""
    found = Layouts(options()).read(Cells(Row(as_typed(cells))))
    return found[1] if found and isinstance(found[1], Conversation) else None


def documents(rows, tokenizer=None, account=None, **keys):
    source_rows = SourceRows(Source([], lambda: iter(rows)), options(**keys), tokenizer or built_in("bytes"))
    return source_rows.documents(account or DatasetStats(), is_train=True)


def encoded(cells, tokenizer=None, account=None, **keys):
    rows = [Row(as_typed(each), line) for line, each in enumerate(cells, start=1)]
    check_columns(rows, options(**keys))
    return list(documents(rows, tokenizer, account, **keys))


def shown(*cells, **keys):
    """Each row as text, with masked text in «» and $ for the end token."""
    return [show(row, built_in("bytes")) for row in encoded(cells, **keys)]


def show(row, tokenizer):
    text = ""
    for train, run in groupby(zip(row.tokens.tolist(), row.mask.tolist(), strict=True), key=lambda pair: pair[1]):
        piece = "".join(tokenizer.stream(token for token, _ in run))
        text += piece if train else f"«{piece}»"
    return text.replace("\0", "$").replace("<|endoftext|>", "$")


def random_text(rng, words):
    return "".join(rng.choices(WORDS, k=words))


built_in = cache(load_tokenizer)


def tokenizer_called(name, folder):
    """bpe splits text as neox does; llama puts a space before every text that it encodes."""
    if name == "llama":
        save_tokenizer(folder)
    elif name == "bpe":
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
        bpe.train_from_iterator([first + second for first in WORDS for second in WORDS] + ["a" * 8], trainer)
        bpe.save(str(folder / "tokenizer.json"))
    else:
        return built_in(name)
    return load_tokenizer(str(folder))
