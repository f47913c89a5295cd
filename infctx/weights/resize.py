"""Grow a model's vocabulary."""

from collections.abc import Mapping

import torch
from torch import Tensor

from infctx.errors import UserError

_ROWS_AT_ONCE = 4096


def with_vocabulary(weights: Mapping[str, Tensor], vocab_size: int) -> dict[str, Tensor]:
    """The weights with new rows after the old ones in the embedding and the head, each the mean of the old rows.

    A new token's logit is then the mean of the old logits, so its probability is at most 1 / the old size, in any
    context. A row of zeros would give the logit 0, which may be far above all that a trained model puts out.
    """
    old_size = len(weights["emb.weight"])
    if vocab_size < old_size:
        raise UserError(
            f"The model has {old_size:,} tokens, and {vocab_size:,} would shrink it. A vocabulary can only grow; "
            "a model with more rows than its tokenizer has tokens works as it is."
        )
    if vocab_size == old_size:
        raise UserError(f"The model has {old_size:,} tokens already. Use it as it is.")
    return dict(weights) | {key: _grown(weights[key], vocab_size) for key in ("emb.weight", "head.weight")}


def _grown(matrix: Tensor, rows: int) -> Tensor:
    try:
        grown = matrix.new_empty(rows, *matrix.shape[1:])
    except RuntimeError as error:
        raise UserError(f"A vocabulary of {rows:,} tokens does not fit in this machine's memory.") from error
    grown[: len(matrix)] = matrix
    total = torch.stack([part.double().sum(0) for part in matrix.split(_ROWS_AT_ONCE)]).sum(0)
    grown[len(matrix) :] = (total / len(matrix)).to(matrix.dtype)
    return grown
