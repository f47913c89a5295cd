"""What a format's writer is given, and the two formats that need nothing but the official tensors."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from infctx.data.metadata import TokenizerMetadata
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.spec import ModelSpec
from infctx.tokenizer import Tokenizer, tokenizer_of_size
from infctx.weights.metadata import ModelMetadata, tokenizer_for
from infctx.weights.targets import ExportRecord, Inputs
from infctx.weights.write import rounded, save_pth, save_safetensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelExport:
    """A whole model to be written. A writer first raises UserError for what it cannot hold, then calls `tensors`.

    A file's `path` has been checked already. The writer of a directory calls `check_directory_target`.
    """

    path: Path
    dtype: torch.dtype
    spec: ModelSpec
    weights: Mapping[str, Tensor]
    shapes: Mapping[str, torch.Size]
    """The official names and shapes of the tensors to write."""
    metadata: TokenizerMetadata
    record: ExportRecord
    inputs: Inputs
    force: bool
    is_quantized: bool = False
    """Whether the large matrices are to be in Q8_0."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: self.tensor(name, self.dtype) for name in self.shapes}

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a weight, with any adapter merged in, and round it to `dtype`."""
        return rounded(self.weights[name].reshape(self.shapes[name]), dtype)

    def tokenizer(self) -> Tokenizer | None:
        """Load the model's tokenizer to include it in the export. Return None if nothing tells which one it is."""
        vocab_size = self.spec.vocab_size
        model = ModelMetadata(vocab_size, self.metadata)
        if (name := model.tokenizer_name) is None:
            return None
        tokenizer = tokenizer_for(model)
        if tokenizer.vocab_size > vocab_size and name != tokenizer_of_size(vocab_size):
            report_mismatch(
                Mismatch.TOKENIZER,
                f"The tokenizer {name!r} has {tokenizer.vocab_size:,} tokens, and the model only {vocab_size:,}.",
                "Name the one that it was trained with in --tokenizer.",
            )
        log.info(f"The export includes the tokenizer {name!r}.")
        return tokenizer


def write_pth(export: ModelExport) -> None:
    save_pth(export.tensors(), export.path, export.record)


def write_safetensors(export: ModelExport) -> None:
    save_safetensors(export.tensors(), export.path, export.record)
