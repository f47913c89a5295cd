"""Read a model file or a checkpoint without running any code from it."""

import hashlib
import math
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError, did_you_mean
from infctx.weights.adapters import merged
from infctx.weights.folders import is_checkpoint_folder, read_folder
from infctx.weights.stored import Stored, Weights

CHECKPOINT_KEY = "infctx"
"""The checkpoint entry that holds this trainer's own record, beside Lightning's."""
CHECKPOINT_VERSION = 1

# What Lightning's wrappers, torch.compile and our LightningModule put before the official names.
_PREFIXES = ("_forward_module.", "_orig_mod.", "model.")


def find_file(path: str | Path) -> Path:
    """The model or checkpoint that `path` names: itself, or the `last.ckpt` in it. A checkpoint may be a folder."""
    path = Path(path).expanduser()
    for candidate in (path, path / "last.ckpt"):
        if candidate.is_file() or is_checkpoint_folder(candidate):
            return candidate
    if (path / "adapter_config.json").is_file():
        raise UserError(f"{str(path)!r} is an adapter, not a model. Give it as model.load_adapter, beside its model.")
    if path.is_dir():
        raise UserError(f"{str(path)!r} is a folder without a last.ckpt. Name a .pth or .ckpt file.")
    neighbours = [str(entry) for entry in path.parent.glob("*") if entry.suffix in (".pth", ".ckpt")]
    start = "" if path.is_absolute() else f" Relative paths start at {Path.cwd()}."
    raise UserError(f"The file {str(path)!r} does not exist.{did_you_mean(str(path), neighbours) or start}")


def read_file(path: Path, tensors: bool = True) -> dict[str, Any]:
    """The dictionary in a .pth or .ckpt, whose tensors stay on the disk until they are used.

    Without `tensors` they may be absent, which spares reading every rank's file of a folder.
    """
    content = read_folder(path, tensors) if path.is_dir() else _load(path)
    record = content.get(CHECKPOINT_KEY)
    if isinstance(record, dict) and record["format_version"] > CHECKPOINT_VERSION:
        raise UserError(
            f"{str(path)!r} has checkpoint format {record['format_version']}, and this infctx reads formats up to "
            f"{CHECKPOINT_VERSION}. Upgrade infctx."
        )
    return content


def read_checkpoint(path: Path, tensors: bool = True) -> dict[str, Any]:
    """The content of a checkpoint that this trainer saved."""
    content = read_file(find_file(path), tensors)
    if CHECKPOINT_KEY not in content:
        raise UserError(
            f"{str(path)!r} is not a checkpoint of an infctx run. To use its weights, give it as model.load_model."
        )
    return content


def read_weights(path: Path, base: str | Path | None = None) -> Weights:
    """The weights in a .pth or .ckpt, under their official names.

    A checkpoint of LoRA or state tuning is merged into the model that it was trained on: `base`, if that has moved.
    """
    content = read_file(path)
    weights, record = weights_in(content, path), content.get(CHECKPOINT_KEY)
    if not (record and (tuning := record.get("tuning"))):
        return weights
    return merged(_base_of(record, path, base), weights, tuning["lora_alpha"] / max(1, tuning["lora_r"]))


def _base_of(record: dict[str, Any], path: Path, base: str | Path | None) -> Weights:
    needs = f"{str(path)!r} holds only what was fine-tuned, and needs the model that it was trained on."
    advice = "Tell `infctx export` where that model is with --base."
    try:
        file = find_file(base or record["base_model"])
    except UserError as error:
        raise UserError(f"{needs} {error}\n{advice}") from error
    if file.resolve() == path.resolve() or fingerprint(weights := read_weights(file)) != record["base_fingerprint"]:
        raise UserError(f"{needs} {str(file)!r} is another model{'' if base else ' by now'}.\n{advice}")
    return weights


def weights_in(content: dict[str, Any], path: object) -> Weights:
    if isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    weights = {}
    for key, value in content.items():
        if not isinstance(key, str) or not isinstance(value, Tensor | Stored):
            raise UserError(f"{str(path)!r} is not an RWKV model: its entry {key!r} is not a named tensor.")
        for prefix in _PREFIXES:
            key = key.removeprefix(prefix)
        weights[key] = Stored.of(value) if isinstance(value, Tensor) else value
    return Weights(weights)


def fingerprint(weights: Weights) -> str:
    """Tells models apart by each tensor's name, size, start and end, whatever file or dtype holds them."""
    digest = hashlib.sha256()
    for name, stored in sorted(weights.stored.items()):
        size = math.prod(stored.shape)
        digest.update(f"{name}{size}".encode())
        for start in (0, max(0, size - 1024)):
            digest.update(stored.cut(start, [min(1024, size)]).read().detach().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _load(path: Path) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except PermissionError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except Exception as error:  # What torch raises depends on where the damage is.
        raise UserError(f"Cannot read {str(path)!r}: {_diagnose(path, error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{str(path)!r} is not an RWKV model: it holds a {type(content).__name__}, not named tensors.")
    return content


def _diagnose(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if start.lstrip().startswith(b"<"):
        return "it is a web page, not a model. Download the file itself (a /resolve/ address, not /blob/)."
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return "it holds Python objects besides tensors, and loading those could run code. Save its state_dict alone."
    if not start or start.startswith((b"PK", b"\x80")):
        return f"it is truncated or damaged ({path.stat().st_size:,} bytes). Download or copy it again."
    return "it is not a PyTorch file, so it is no RWKV model. Name a .pth or .ckpt file."
