"""Round weights to their file's dtype, and write model files and checkpoints without replacing anyone's work."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from infctx.files import atomic_file, atomic_files, remove_leftovers, writing
from infctx.model.rwkv import RWKV
from infctx.weights.targets import ExportRecord

_ENTRIES_AT_ONCE = 1 << 18
_SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy in `dtype`. Values that it can hold stay as they are, and equal inputs round alike.

    A short run moves most weights by less than half a bf16 step, so rounding to the nearest value would undo it.
    Rounding to 16 bits is therefore stochastic: it picks one of the two neighbors so that the mean is kept.
    """
    tensor = tensor.detach()
    result = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize > 2 or tensor.dtype == dtype:
        return result
    parts = zip(tensor.reshape(-1).split(_ENTRIES_AT_ONCE), result.view(-1).split(_ENTRIES_AT_ONCE), strict=True)
    for part, nearest in parts:
        exact = part.float().contiguous()
        error = exact - nearest
        if not error.any():
            continue
        # The bits of a float count its steps away from zero.
        other = (nearest.view(torch.int16) + (exact.abs() - nearest.abs()).sign().to(torch.int16)).view(dtype)
        chance = error / (other.float() - nearest)
        # Seeded by the values: with a fixed seed, the same weights would lose their updates in every export.
        uniform = torch.rand(len(exact), generator=torch.Generator().manual_seed(zlib.crc32(exact.numpy().data)))
        nearest.copy_(other.where(uniform < chance, nearest))
    return result


def save_durably(content: Mapping[str, object], path: str | Path, zip_comment: bytes = b"") -> None:
    """Call `torch.save` with CRCs turned on, and sync the file to disk."""
    with open(path, "wb") as file, serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, file)
        if zip_comment:  # An archive ends with its comment's length, which torch leaves at 0, and then the comment.
            file.seek(-2, os.SEEK_END)
            file.write(len(zip_comment).to_bytes(2, "little") + zip_comment)
        file.flush()
        os.fsync(file.fileno())


def save_pth(tensors: Mapping[str, Tensor], path: Path, record: ExportRecord) -> None:
    """Write the flat dictionary of tensors that the `rwkv` package and its relatives load."""
    # A view of a checkpoint's flat buffer would bring all of that buffer into the file.
    content = {name: t.clone() if t.untyped_storage().nbytes() > t.nbytes else t for name, t in tensors.items()}
    remove_leftovers(path)
    with writing(path), atomic_file(path) as staged:
        save_durably(content, staged, json.dumps(record.as_metadata()).encode())


def save_model(model: RWKV, path: Path, dtype: torch.dtype) -> None:
    """Write a model as `infctx init` does."""
    tensors = {name: tensor.to("cpu", dtype) for name, tensor in model.state_dict().items()}
    save_pth(tensors, path, ExportRecord("init"))


def save_directory(
    directory: Path,
    tensor_file: str,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    texts: Mapping[str, str],
    outdated: Iterable[str] = (),
) -> None:
    """Write a safetensors file and text files, of which the last is the config, and remove the `outdated` files."""
    with writing(directory), atomic_files(directory, [tensor_file, *texts], outdated) as staged:
        save_safetensors(tensors, staged[tensor_file], metadata)
        for name, text in texts.items():
            staged[name].write_text(text + "\n", encoding="utf-8")


def save_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """Replace the library's writer, which orders the metadata at random and leaves a temporary file when killed."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # Keeps each tensor aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].detach().contiguous().view(-1).view(torch.uint8).numpy().data)
