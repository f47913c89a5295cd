"""Read a model file or a checkpoint without running any code from it."""

import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from infctx.errors import UserError, did_you_mean
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.spec import read_spec
from infctx.weights.adapters import merged, method_in
from infctx.weights.fingerprint import Fingerprint, fingerprint
from infctx.weights.hub import download
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.pretrained import directory_of, needs_config, read_pretrained, weights_file
from infctx.weights.sharded import content_directory, is_sharded_checkpoint, read_sharded
from infctx.weights.targets import is_on_hub
from infctx.weights.tensor_files import read_tensor_file

CHECKPOINT_KEY = "infctx"
"""The checkpoint entry that holds this trainer's own record, beside Lightning's."""
CHECKPOINT_VERSION = 2

# What Lightning's wrappers, torch.compile and our LightningModule put before the official names.
_PREFIXES = ("_forward_module.", "_orig_mod.", "model.")
_SIZES = ("arch", "n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn", "head_size")


def find_file(path: str | Path) -> Path:
    """Return the model or checkpoint that `path` names: itself, or the `last.ckpt` in it. Either may be a directory.

    An hf:// address is downloaded.
    """
    if re.match(r"[\w:]{2,}:/", str(path)) and not is_on_hub(path):
        raise UserError(
            "A model or checkpoint cannot be a web address or another URL. Download it and give its path or, "
            "for one on the hub, write hf://owner/repository/file.pth."
        )
    path = download(str(path)) if is_on_hub(path) else Path(path).expanduser()
    if directory := directory_of(path):
        return directory
    for candidate in (path, path / "last.ckpt"):
        if candidate.is_file() or is_sharded_checkpoint(candidate):
            return candidate
    if weights_file(path):
        return path
    if (path / "adapter_config.json").is_file():
        raise UserError(
            f"{str(path)!r} is an adapter, not a model. Give it as model.load_adapter, beside its model, or merge the "
            "two with `infctx export ADAPTER merged.pth --base MODEL`."
        )
    if path.is_dir():
        raise UserError(
            f"{str(path)!r} is a directory without a last.ckpt, or a config.json and weights. "
            "Name a .pth or .ckpt file."
        )
    if path.is_symlink():
        raise UserError(
            f"{str(path)!r} is a link to {str(path.readlink())!r}, which does not exist. Name another file."
        )
    suffixes = (".pth", ".ckpt", ".safetensors")
    neighbors = [str(entry) for entry in path.parent.glob("*") if entry.suffix in suffixes and os.path.exists(entry)]
    start = "" if path.is_absolute() else f" Relative paths start at {Path.cwd()}."
    raise UserError(f"The file {str(path)!r} does not exist.{did_you_mean(str(path), neighbors) or start}")


def read_file(path: Path, tensors: bool = True, verify: bool = True) -> dict[str, Any]:
    """Read the dictionary in a model or a checkpoint, whose tensors stay on the disk until they are used.

    Damage raises DamagedFileError. Without `verify`, only the tensors' shapes may be used, as their values are not
    checked. Without `tensors` they may be absent too, which spares opening every rank's file of a directory.
    """
    if path.is_dir() and not is_sharded_checkpoint(path) and weights_file(path):
        return read_pretrained(path, tensors and verify)
    content = read_sharded(path, tensors, verify) if path.is_dir() else read_tensor_file(path, tensors and verify)
    if needs_config(content):
        raise UserError(
            f"{str(path)!r} is a part of a Hugging Face or fla model. Name its directory, with the config.json."
        )
    record = content.get(CHECKPOINT_KEY)
    if isinstance(record, dict) and record["format_version"] > CHECKPOINT_VERSION:
        raise UserError(
            f"{str(path)!r} has checkpoint format {record['format_version']}, and this infctx reads formats up to "
            f"{CHECKPOINT_VERSION}. Upgrade infctx."
        )
    return content


def read_checkpoint(path: Path, tensors: bool = True) -> dict[str, Any]:
    """Read a checkpoint, and refuse any file that infctx did not save as one."""
    content = read_file(find_file(path), tensors)
    if CHECKPOINT_KEY not in content:
        raise UserError(
            f"{str(path)!r} is not a checkpoint of an infctx run. To use its weights, give it as model.load_model."
        )
    return content


def read_weights(path: Path, base: str | Path | None = None, verify: bool = True) -> Weights:
    """Read the weights in a model or a checkpoint, under their official names.

    A checkpoint of an adapter or state is merged into the model that it was trained on: `base`, if that has moved.
    """
    content = read_file(path, verify=verify)
    weights, record = weights_in(content, path), content.get(CHECKPOINT_KEY)
    if not (record and (tuning := record.get("tuning"))):
        return weights
    return merged(_base_of(record, path, base), weights, method_in(tuning))


def fingerprint_of(model: str | Path, base: str | Path | None = None) -> Fingerprint:
    """Return the fingerprint of a model in any format. It is cached until the model's files change."""
    path = find_file(model)
    if is_sharded_checkpoint(path):
        files = sorted(content_directory(path).glob("*.pt"))
    else:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    weights = read_weights(path, base)
    return fingerprint(weights, [] if tuned_from(path) else files)  # Such a checkpoint depends on its base too.


def tuned_from(path: Path) -> str | None:
    """Return the fingerprint of the base model, if `path` is a checkpoint of an adapter or state tuning."""
    if path.is_dir() and not is_sharded_checkpoint(path):
        return None
    record = read_file(path, tensors=False).get(CHECKPOINT_KEY)
    return record["base_fingerprint"] if record and record.get("tuning") else None


def _base_of(record: dict[str, Any], path: Path, base: str | Path | None) -> Weights:
    needs = f"{str(path)!r} holds only what was fine-tuned, and needs the model that it was trained on."
    advice = "Give that model as --base to `infctx export`, `generate` or `evaluate`."
    try:
        file = find_file(base or record["base_model"])
    except UserError as error:
        raise UserError(f"{needs} {error}\n{advice}") from error
    fact = f"{needs} {str(file)!r} is another model{'' if base else ' by now'}."
    if tuned_from(file):
        raise UserError(f"{fact}\n{advice}")
    weights = read_weights(file)
    if not fingerprint_of(file).matches(record["base_fingerprint"]):
        spec = read_spec(weights)
        if any(getattr(spec, size) != record["model"][size] for size in _SIZES):  # No flag could make it fit.
            raise UserError(f"{fact}\n{advice}")
        report_mismatch(Mismatch.BASE_MODEL, fact, advice)
    return weights


def weights_in(content: dict[str, Any], path: object) -> Weights:
    """Return the weights in a file's content, without the prefixes of any wrappers. `path` is for errors."""
    if isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    weights = {}
    for key, value in content.items():
        if not isinstance(key, str) or not isinstance(value, Tensor | LazyTensor):
            raise UserError(f"{str(path)!r} is not an RWKV model: its entry {key!r} is not a named tensor.")
        for prefix in _PREFIXES:
            key = key.removeprefix(prefix)
        weights[key] = LazyTensor.of(value) if isinstance(value, Tensor) else value
    return Weights(weights)
