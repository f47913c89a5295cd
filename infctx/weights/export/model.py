"""What a format's writer is given, and the two formats that need nothing but the official tensors."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from infctx.data.metadata import TokenizerMetadata
from infctx.errors import UserError
from infctx.files import atomic_file, writing
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.spec import ModelSpec
from infctx.tokenizer import Tokenizer, tokenizer_of_size
from infctx.weights.metadata import ModelMetadata, tokenizer_for
from infctx.weights.targets import ExportRecord, Inputs
from infctx.weights.write import rounded, save_pth, save_safetensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """Where and how a model, an adapter or a state is written."""

    path: Path
    format: str
    dtype: torch.dtype
    is_quantized: bool
    """Whether the large matrices are to be in Q8_0."""
    metadata: TokenizerMetadata | None
    record: ExportRecord
    inputs: Inputs
    force: bool


@dataclass(frozen=True)
class ModelExport(Export):
    """A whole model to be written. A writer first calls `refuse` for what it cannot hold, and then `tensors`.

    A file's `path` has been checked already. The writer of a directory calls `check_directory_target`.
    """

    spec: ModelSpec
    weights: Mapping[str, Tensor]
    shapes: Mapping[str, torch.Size]
    """The official names and shapes of the tensors to write."""

    @property
    def recorded(self) -> TokenizerMetadata:
        return self.metadata or TokenizerMetadata()

    def refuse(self, program: str, feature: str, instead: str = "pth or safetensors") -> UserError:
        return UserError(f"{program} cannot run an RWKV-{self.spec.arch[1:]} with {feature}. Use --format {instead}.")

    def require_equal_widths(self, program: str) -> None:
        if self.spec.dim_att != self.spec.n_embd:
            raise self.refuse(program, f"the attention width {self.spec.dim_att} at the width {self.spec.n_embd}")

    def tensors(self) -> dict[str, Tensor]:
        return {name: self.tensor(name, self.dtype) for name in self.shapes}

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a weight, with any adapter merged in, and round it to `dtype`."""
        return rounded(self.weights[name].reshape(self.shapes[name]), dtype)

    def tokenizer(self) -> Tokenizer | None:
        """Load the model's tokenizer to include it in the export. Return None if nothing tells which one it is."""
        vocab_size = self.spec.vocab_size
        model = ModelMetadata(vocab_size, self.recorded)
        if (name := model.tokenizer_name) is None:
            return None
        tokenizer = tokenizer_for(model)
        if tokenizer.vocab_size > vocab_size and name != tokenizer_of_size(vocab_size):
            fact = f"The tokenizer {name!r} has {tokenizer.vocab_size:,} tokens, and the model only {vocab_size:,}."
            report_mismatch(Mismatch.TOKENIZER, fact, "Name the one that it was trained with in --tokenizer.")
        log.info(f"The export includes the tokenizer {name!r}.")
        return tokenizer


def write_pth(export: ModelExport) -> None:
    save_pth(export.tensors(), export.path, export.record)


def write_safetensors(export: ModelExport) -> None:
    with writing(export.path), atomic_file(export.path) as staged:
        save_safetensors(export.tensors(), staged, export.record.as_metadata())
