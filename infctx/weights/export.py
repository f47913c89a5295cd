"""From a checkpoint to a model file."""

import logging
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.weights.load import load_model
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint, read_file, read_weights
from infctx.weights.write import save_model

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_LEAST_SURVIVING_SHARE = 0.9


def export(checkpoint: str | Path, output: str | Path | None = None, dtype: str = "bf16") -> Path:
    """Write a checkpoint's weights as a .pth file, by default `rwkv_model.pth` beside or in it, and return its path."""
    source = find_file(checkpoint)
    content = read_file(source, tensors=False)
    record = content.get(CHECKPOINT_KEY)
    base = Path(record["base_model"]) if record else None
    target = Path(output).expanduser() if output else source if source.is_dir() else source.parent
    if target.is_dir() or str(output).endswith(("/", os.sep)):
        target /= "rwkv_model.pth"
    _check_target(target, source, base)

    save_model(load_model(source, dtype=_DTYPES[dtype]), target, _DTYPES[dtype])
    if record and base:
        log.info(f"Exported step {content['global_step']:,} from {source}.")
        if dtype == "bf16" and (start := _weights_if_unchanged(base, record["base_fingerprint"])):
            _warn_if_rounded_away(start, read_weights(source))
    return target


def _check_target(target: Path, source: Path, base: Path | None) -> None:
    """An earlier export may be replaced, but nothing that could not be made again."""
    if target.resolve() == source.resolve() or target.suffix == ".ckpt":
        what = "a checkpoint or the input"
    elif target.exists() and target.resolve() == base:
        what = "the model that the run started from"
    elif target.exists() and target.suffix != ".pth" and not zipfile.is_zipfile(target):
        what = "a file that is no model"
    else:
        return
    raise UserError(f"Exporting to {str(target)!r} could replace {what}. Name a new .pth file.")


def _weights_if_unchanged(path: Path, expected_fingerprint: str) -> Mapping[str, Tensor] | None:
    try:
        weights = read_weights(find_file(path))
    except UserError:
        return None
    return weights if fingerprint(weights) == expected_fingerprint else None


def _warn_if_rounded_away(start: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    """A short fine-tune of a bf16 model moves most weights by less than bf16 can tell apart."""
    surviving = whole = 0.0
    for key, weight in trained.items():
        before = start[key].reshape(weight.shape).float()
        change = weight.float() - before
        surviving += (change * (weight.bfloat16().float() - before)).sum().item()
        whole += change.square().sum().item()
    if surviving < _LEAST_SURVIVING_SHARE * whole:
        log.warning(
            f"Rounding to bf16 kept only {surviving / whole:.0%} of what this run changed: its updates are that small. "
            "To keep it all, add fp32 to this command and run the model in fp32, or train longer or at a higher rate."
        )
