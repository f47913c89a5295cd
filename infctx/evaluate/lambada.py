"""LAMBADA by RWKV-LM's protocol: the model reads token 0 and a passage, and must predict the passage's last word."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import numpy as np

from infctx.config.load import Config
from infctx.console import counted
from infctx.data.sources.files import File
from infctx.data.sources.json import read_json
from infctx.errors import UserError
from infctx.evaluate.hardware import Hardware, require_positive
from infctx.evaluate.loss import perplexity_of
from infctx.evaluate.options import EvaluationConfig
from infctx.evaluate.scorer import Setup, continuation_example
from infctx.generate import check_prompt
from infctx.weights.load import ModelFiles

_SOURCE = "LAMBADA's passages are in RWKV-LM's repository, as RWKV-v7/misc/lambada_test.jsonl."


class PassageScore(TypedDict):
    row: int
    """Counted from 1."""
    word: str
    log_probability: float
    correct: bool


@dataclass(frozen=True)
class LambadaResult:
    accuracy: float
    """The share of the passages in which each token of the last word is the most likely one."""
    perplexity: float | None
    """Per word, not per token. None if it is too large for a float."""
    passages: int
    tokenizer: str
    row_scores: list[PassageScore] = field(repr=False)
    setup: Setup = field(repr=False, compare=False)
    """The files, device and precision that were used."""


def evaluate_lambada(
    model: str | Path | ModelFiles,
    file: str | Path,
    max_rows: int | None,
    tokenizer_name: str | None,
    config: Config,
    hardware: Hardware,
) -> LambadaResult:
    """Read the passages, load the model and score it. `api.lambada` describes the arguments."""
    require_positive(max_rows=max_rows)
    if not (passages := list(_passages(Path(file).expanduser()))[:max_rows]):
        raise UserError(f"{str(file)!r} is empty. {_SOURCE}")
    settings = EvaluationConfig.from_config(config)
    setup = Setup.of(model, settings, hardware)
    tokenizer, vocab_size = setup.load_tokenizer(tokenizer_name, settings), setup.metadata.vocab_size
    examples = []
    for number, (context, word) in enumerate(passages):
        before, target = tokenizer.encode_batch([context, f" {word}"])
        check_prompt(before + target, tokenizer, vocab_size)
        if not (example := continuation_example(number, [[tokenizer.end_token], before], target)):
            raise UserError(f"The tokenizer {tokenizer.name!r} has no token for {word!r}. Name the model's own.")
        examples.append(example)
    total = sum(map(len, examples))
    scorer = setup.load_scorer(f"Scoring {counted(len(examples), 'passage')}", total)
    losses, correct = scorer.totals(examples, len(examples), total, vocab_size)
    scores = [
        PassageScore(row=index + 1, word=word, log_probability=-float(losses[index]), correct=bool(correct[index]))
        for index, (_, word) in enumerate(passages)
    ]
    perplexity = perplexity_of(float(np.mean(losses)))
    return LambadaResult(float(correct.mean()), perplexity, len(scores), tokenizer.name, scores, setup)


def _passages(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the text before each passage's last space, and the word after it."""
    if not path.is_file():
        raise UserError(f"There is no file {str(path)!r}. {_SOURCE}")
    for row in read_json(File.at(path)):
        text = row.cells.get("text")
        context, _, word = text.rstrip().rpartition(" ") if isinstance(text, str) else ("", "", "")
        if not (context and word):
            raise row.error(f'Each row needs a "text" with a space before its last word. {_SOURCE}')
        yield context, word
