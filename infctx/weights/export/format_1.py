"""Recognize a .pth export of format 1, which has no export record, so that a new export may replace it."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.weights.adapters import STATE
from infctx.weights.export_record import read_export_record
from infctx.weights.integrity import is_zip
from infctx.weights.metadata import metadata_path, read_metadata
from infctx.weights.tensor_files import read_tensor_file


def is_format_1_export(target: Path, has_default_name: bool, weights: Mapping[str, Tensor]) -> bool:
    """Whether `target` is such an export, of the same kind as the model or state `weights` that would replace it.

    One of a checkpoint has its tokenizer metadata beside it. Any other counts only under the default name, or if it
    holds the very same weights.
    """
    if not is_zip(target) or read_export_record(target):
        return False
    try:
        with zipfile.ZipFile(target) as archive:
            archive.getinfo("archive/.format_version")  # Given a path, torch would have named the folder after it.
        old = read_tensor_file(target, verify=False)
        if not all(isinstance(tensor, Tensor) for tensor in old.values()) or _is_state(old) != _is_state(weights):
            return False
        if has_default_name or (metadata_path(target).is_file() and read_metadata(target)):
            return True
    except (UserError, KeyError, zipfile.BadZipFile):
        return False
    return old.keys() == weights.keys() and all(
        torch.equal(tensor.flatten(), weights[name].to(tensor.dtype).flatten()) for name, tensor in old.items()
    )


def _is_state(weights: Mapping[str, Tensor]) -> bool:
    return all(str(name).endswith(STATE) for name in weights)
