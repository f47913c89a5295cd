"""Loss, perplexity and bits per byte."""

import logging
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from infctx.evaluate.passages import Passage
from infctx.evaluate.positions import PositionBin, PositionTally
from infctx.evaluate.reader import Reader
from infctx.evaluate.token_bytes import UNKNOWN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossResult:
    loss: float
    """In nats, the mean over the scored tokens."""
    bits_per_byte: float | None
    """Over the scored tokens that stand for text. None if their bytes cannot be counted."""
    tokens: int
    bytes: int | None
    documents: int
    by_position: list[PositionBin]

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss) if self.loss < math.log(sys.float_info.max) else None


def count_predictions(passages: Iterable[Passage]) -> int:
    """A pass without the model, which also brings up any bad row before the long work."""
    total = 0
    with tqdm(desc="Checking the data", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as bar:
        for passage in passages:
            total += passage.predictions
            bar.update(passage.predictions)
    return total


def measure_loss(reader: Reader, passages: Iterable[Passage], total: int, sizes: np.ndarray | None) -> LossResult:
    """`total` is the number of predictions in the passages, and `sizes` the bytes of each token id."""
    tally, loss, text_loss, tokens, text_bytes, unknown = PositionTally(), 0.0, 0.0, 0, 0, 0
    for call, losses, _ in reader.read(passages, total):
        tally.add(call.scored, losses, call.unfinished)
        loss, tokens = loss + float(losses.sum()), tokens + len(losses)
        if sizes is not None:
            size = sizes[call.scored.targets]
            text_loss += float(losses[size > 0].sum())
            text_bytes += int(size[size > 0].sum())
            unknown += int((size == UNKNOWN).sum())
    if unknown:
        log.warning(
            f"Bits per byte is left out: the tokenizer has no text for {unknown:,} of the scored tokens, "
            "which are its unknown token or lie outside its vocabulary."
        )
    counted = None if sizes is None or unknown else text_bytes
    bits_per_byte = text_loss / math.log(2) / counted if counted else None
    bins = tally.finish()
    return LossResult(loss / tokens, bits_per_byte, tokens, counted, tally.documents, bins)
