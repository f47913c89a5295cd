"""Write model files and checkpoints: whole, or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.weights.export_record import EXPORT_KEY, ExportRecord, Kind
from infctx.weights.staging import flush, publish, remove_leftovers, temporary_file
from infctx.weights.staging import staging_path as staging_path
from infctx.weights.targets import CONFIG, WEIGHT_FILES, exported_files

_SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full disk, or any other failure to write, as a failure to write `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, raised while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"Cannot write {str(path)!r}: {cause.strerror or cause}. Free some space or choose another path."
        ) from error


def save_durably(content: dict[str, Any], path: str | Path, zip_comment: bytes = b"") -> None:
    with open(path, "wb") as file, serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, file)
        if zip_comment:  # An archive ends with its comment's length, which torch leaves at 0, and then the comment.
            file.seek(-2, os.SEEK_END)
            file.write(len(zip_comment).to_bytes(2, "little") + zip_comment)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A failure leaves what was there before."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_file(path) as staged:
            yield staged
            publish(staged, path)


def save_pth(tensors: Mapping[str, Tensor], path: Path, record: ExportRecord) -> None:
    """Write the flat dictionary of tensors that the `rwkv` package and its relatives load."""
    # A view of a checkpoint's flat buffer would bring all of that buffer into the file.
    content = {name: t.clone() if t.untyped_storage().nbytes() > t.nbytes else t for name, t in tensors.items()}
    remove_leftovers(path)
    with staged_file(path) as staged:
        save_durably(content, staged, record.zip_comment())


def save_model(model: RWKV, path: Path, dtype: torch.dtype) -> None:
    """Write a new model."""
    save_pth(
        {key: tensor.to("cpu", dtype) for key, tensor in model.state_dict().items()}, path, ExportRecord(Kind.INIT)
    )


def save_safetensors(tensors: Mapping[str, Tensor], path: Path, record: ExportRecord) -> None:
    with staged_file(path) as staged:
        _write_safetensors(tensors, staged, {EXPORT_KEY: record.to_json()})


def save_pretrained(
    tensors: Mapping[str, Tensor], texts: Mapping[str, str], folder: Path, record: ExportRecord
) -> None:
    """Write the weights, and the `texts` by file name, in the place of an earlier export's. Other files stay."""
    metadata = {EXPORT_KEY: replace(record, files=[WEIGHT_FILES[0], *texts]).to_json()}
    texts = {name: texts[name] for name in sorted(texts, key=lambda name: name == CONFIG)}
    save_folder(folder, WEIGHT_FILES[0], tensors, metadata, texts, exported_files(folder))


def save_folder(
    folder: Path,
    tensor_file: str,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    texts: Mapping[str, str],
    outdated: list[str],
) -> None:
    """Write a safetensors file and text files, of which the last is the config, and remove the `outdated` files."""
    names = [tensor_file, *texts]
    with writing(folder), ExitStack() as stack:
        folder.parent.mkdir(parents=True, exist_ok=True)
        place = folder / "export" if folder.is_dir() else folder  # An existing folder may be a mount point.
        remove_leftovers(place)
        staged = {name: stack.enter_context(temporary_file(place)) for name in names}
        _write_safetensors(tensors, staged[tensor_file], metadata)
        for name, text in texts.items():
            staged[name].write_text(text + "\n", encoding="utf-8")
            flush(staged[name])
        folder.mkdir(exist_ok=True)
        # The config goes first and comes last, so that nothing loads a mixture of two exports.
        for name in (names[-1], *(name for name in outdated if name != tensor_file)):
            (folder / name).unlink(missing_ok=True)
        for name in names:
            publish(staged[name], folder / name)


def _write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """The library's writer puts the metadata in random order, and makes a temporary file that a kill leaves behind."""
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
    flush(path)
