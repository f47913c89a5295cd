"""Find and read a model file or a checkpoint, without running any code from it."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from infctx.errors import Mismatch, UserError, did_you_mean, report_mismatch
from infctx.model.spec import read_spec
from infctx.weights.adapters import CONFIG_FILE, merged, method_in
from infctx.weights.fingerprint import Fingerprint, fingerprint
from infctx.weights.hub import download, is_on_hub, weights_file
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.pretrained import belongs_to_directory, directory_tensors, official_tensors
from infctx.weights.sharded import content_directory, is_sharded_checkpoint, read_sharded
from infctx.weights.tensor_files import check_version, read_tensor_file

log = logging.getLogger(__name__)

CHECKPOINT_KEY = "infctx"
"""The checkpoint entry that holds this trainer's own record, beside Lightning's."""
CHECKPOINT_VERSION = 2

# What Lightning's wrappers, torch.compile and our LightningModule put before the official names.
_PREFIXES = ("_forward_module.", "_orig_mod.", "model.")
_SIZES = ("arch", "n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn", "head_size")


def find_file(path: str | Path) -> Path:
    """Return `path` itself, or the `last.ckpt` in it, from which a run resumes. Either may be a directory.

    An hf:// address is downloaded. For the model that a path stands for, call `find_model`.
    """
    if re.match(r"[\w:]{2,}:/", str(path)) and not is_on_hub(path):
        raise UserError(
            "A model or checkpoint cannot be a web address or another URL. Download it and give its path or, "
            "for one on the hub, write hf://owner/repository/file.pth."
        )
    path = download(str(path)) if is_on_hub(path) else Path(path).expanduser()
    if belongs_to_directory(path):
        return path.parent
    for candidate in (path, path / "last.ckpt"):
        if candidate.is_file() or is_sharded_checkpoint(candidate):
            return candidate
    if weights_file(path):
        return path
    raise UserError(f"{str(path)!r} {_why_no_model(path)}")


def _why_no_model(path: Path) -> str:
    if (path / CONFIG_FILE).is_file():
        return (
            "is an adapter, not a model. Give it as model.load_adapter, beside its model, or merge the two with "
            "`infctx export ADAPTER merged.pth --base MODEL`."
        )
    if path.is_dir():
        return "is a directory without a last.ckpt, or a config.json and weights. Name a .pth or .ckpt file."
    if path.is_symlink():
        return f"is a link to {str(path.readlink())!r}, which does not exist. Name another file."
    suffixes = (".pth", ".ckpt", ".safetensors")
    neighbors = [str(entry) for entry in path.parent.glob("*") if entry.suffix in suffixes and os.path.exists(entry)]
    start = "" if path.is_absolute() else f" Relative paths start at {Path.cwd()}."
    return f"does not exist.{did_you_mean(str(path), neighbors) or start}"


def find_model(path: str | Path, announce: bool = False) -> Path:
    """Like `find_file`, but the directory of a run that stopped early means its best checkpoint, and not its last."""
    last = find_file(path)
    if last != Path(path).expanduser() / "last.ckpt":
        return last
    callbacks = read_file(last, tensors=False).get("callbacks", {})
    if (name := callbacks.get("CheckpointCallback", {}).get("result")) is None:
        return last
    best, advice = last.parent / name, f"For its last step, name {last}."
    if not best.exists():
        raise UserError(f"The run stopped early, and its best checkpoint, {str(best)!r}, is gone. {advice}")
    if announce:
        log.info(f"The run stopped early, so this takes its best checkpoint, {best}. {advice}")
    return best


def read_file(path: Path, tensors: bool = True, verify: bool = True) -> dict[str, Any]:
    """Read the dictionary in a model or a checkpoint, whose tensors stay on the disk until they are used.

    Damage raises DamagedFileError. Without `verify`, only the tensors' shapes may be used, as their values are not
    checked. Without `tensors` they may be absent too, which spares opening every rank's file of a directory.
    """
    if not is_sharded_checkpoint(path) and (file := weights_file(path)):
        return dict(official_tensors(directory_tensors(file, tensors and verify), path))
    content = read_sharded(path, tensors, verify) if path.is_dir() else read_tensor_file(path, tensors and verify)
    if any(str(name).startswith(("rwkv.", "rwkv7.")) or ".attn_norm." in str(name) for name in content):
        raise UserError(
            f"{str(path)!r} is a part of a Hugging Face or fla model. Name its directory, with the config.json."
        )
    if isinstance(record := content.get(CHECKPOINT_KEY), dict):
        check_version(path, record["format_version"], CHECKPOINT_VERSION)
    return content


def read_checkpoint(path: Path, tensors: bool = True) -> dict[str, Any]:
    """Read a checkpoint, and refuse any file that infctx did not save as one."""
    content = read_file(find_file(path), tensors)
    if CHECKPOINT_KEY not in content:
        raise UserError(
            f"{str(path)!r} is not a checkpoint of an infctx run. To use its weights, give it as model.load_model."
        )
    return content


def run_record(path: Path) -> dict[str, Any]:
    """Return what a checkpoint records of its run. For any other model, that is empty."""
    return read_file(path, tensors=False).get(CHECKPOINT_KEY, {})


def tuned_from(path: Path) -> str | None:
    """Return the fingerprint of the base model, if `path` is a checkpoint of an adapter or state tuning."""
    record = run_record(path)
    return record["base_fingerprint"] if record.get("tuning") else None


def read_weights(path: Path, base: str | Path | None = None, verify: bool = True) -> Weights:
    """Read the weights in a model or a checkpoint, under their official names.

    A checkpoint of an adapter or state is merged into the model that it was trained on: `base`, if that has moved.
    """
    content = read_file(path, verify=verify)
    weights, record = weights_in(content, path), content.get(CHECKPOINT_KEY, {})
    if not record.get("tuning"):
        return weights
    needs = f"{str(path)!r} holds only what was fine-tuned, and needs the model that it was trained on."
    advice = "Give that model as --base to `infctx export`, `generate` or `evaluate`."
    try:
        file = find_model(base or record["base_model"])
    except UserError as error:
        raise UserError(f"{needs} {error}\n{advice}") from error
    fact = f"{needs} {str(file)!r} is another model{'' if base else ' by now'}."
    if tuned_from(file):
        raise UserError(f"{fact}\n{advice}")
    frozen = read_weights(file)
    if not fingerprint_of(file).matches(record["base_fingerprint"]):
        spec = read_spec(frozen)
        if any(getattr(spec, size) != record["model"][size] for size in _SIZES):  # No flag could make it fit.
            raise UserError(f"{fact}\n{advice}")
        report_mismatch(Mismatch.BASE_MODEL, fact, advice)
    method = method_in(record["tuning"])
    return merged(frozen, method, *method.split(weights.stored)) if method else frozen | weights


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
        weights[key] = value
    return Weights(weights)


def fingerprint_of(model: str | Path, base: str | Path | None = None) -> Fingerprint:
    """Return the fingerprint of a model in any format. It is cached until the model's files change."""
    path = find_model(model)
    if is_sharded_checkpoint(path):
        files = sorted(content_directory(path).glob("*.pt"))
    else:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    weights = read_weights(path, base)
    return fingerprint(weights, [] if tuned_from(path) else files)  # Such a checkpoint depends on its base too.
