"""LAMBADA by RWKV-LM's protocol: the model reads token 0 and a passage, and must predict the passage's last word."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from infctx.config.load import Config, ConfigSource, applying
from infctx.console import counted
from infctx.data.sources.files import File
from infctx.data.sources.json import read_json
from infctx.errors import UserError
from infctx.evaluate.measurement import Hardware, Result, Score, Setup, perplexity_of, perplexity_text, scores_of
from infctx.evaluate.options import require_positive
from infctx.evaluate.scorer import continuation_example
from infctx.generate import check_prompt
from infctx.weights.load import ModelFiles

_SOURCE = "LAMBADA's passages are in RWKV-LM's repository, as RWKV-v7/misc/lambada_test.jsonl."


@dataclass(frozen=True)
class LambadaResult(Result):
    accuracy: float
    """The fraction of the passages in which each token of the last word is the most likely one."""
    perplexity: float | None
    """Per word, not per token. None if it is too large for a float."""
    passages: int

    def table(self) -> str:
        return (
            f"Accuracy    {self.accuracy:.2%}\n"
            f"Perplexity  {perplexity_text(self.perplexity)}\n"
            f"Scored      the last word of {counted(self.passages, 'passage')}"
        )

    def main_scores(self) -> list[Score]:
        return scores_of("LAMBADA", {"accuracy": self.accuracy, "perplexity": self.perplexity})


def lambada(
    model: str | Path | ModelFiles,
    file: str | Path,
    *,
    max_rows: int | None = None,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    **hardware: Unpack[Hardware],
) -> LambadaResult:
    """Measure how well a model predicts the last word of each `text` in a JSON Lines file, as RWKV-LM does."""
    require_positive(max_rows=max_rows)
    with applying(config, data_only=True) as config:
        if not (passages := list(_passages(Path(file).expanduser()))[:max_rows]):
            raise UserError(f"{str(file)!r} is empty. {_SOURCE}")
        setup = Setup(model, config, **hardware)
        encoder, vocab_size, examples = setup.load_tokenizer(tokenizer), setup.metadata.vocab_size, []
        for number, (context, word) in enumerate(passages):
            before, target = encoder.encode_batch([context, f" {word}"])
            check_prompt(before + target, encoder, vocab_size)
            if not (example := continuation_example(number, [[encoder.end_token], before], target)):
                raise UserError(f"The tokenizer {encoder.name!r} has no token for {word!r}. Name the model's own.")
            examples.append(example)
        total = sum(map(len, examples))
        scorer = setup.load_scorer(f"Scoring {counted(len(examples), 'passage')}", total)
        losses, correct = scorer.totals(examples, len(examples), total, vocab_size)
    return LambadaResult(
        accuracy=float(correct.mean()),
        perplexity=perplexity_of(losses.mean()),
        passages=len(passages),
        tokenizer=encoder.name,
        settings=setup.settings(data=file),
        row_scores=[
            {"row": index + 1, "word": word, "log_probability": -float(losses[index]), "correct": bool(correct[index])}
            for index, (_, word) in enumerate(passages)
        ],
    )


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
