"""Write one model's weights into another of the same size or larger."""

import logging
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import read_spec
from infctx.weights.rounding import rounded

log = logging.getLogger(__name__)


def merged_weights(
    source: Mapping[str, Tensor], target: Mapping[str, Tensor], *, average: bool = False, stretch: bool = False
) -> dict[str, Tensor]:
    """The target's tensors, in its shapes and dtypes, replaced by or averaged with the source's of the same name.

    A smaller tensor goes into the centre of the target's, or with `stretch` is interpolated to its shape.
    """
    _check_sizes(source, target)
    aligned = {
        key: part for key in source if key in target and (part := _aligned(source[key], target[key])) is not None
    }
    for key, part in aligned.items():
        if not stretch and any(size > room for size, room in zip(part.shape, target[key].shape, strict=True)):
            raise UserError(
                f"The source's {key!r} has the shape {tuple(part.shape)}, which does not fit into the target's "
                f"{tuple(target[key].shape)}. Choose a larger target, or add --resize_mode reshape."
            )
    if unused := [key for key in source if key not in aligned]:
        listed = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
        log.warning(f"These tensors of the source have no counterpart in the target, and were left out: {listed}.")
    written = {key: _written(part, target[key], average, stretch) for key, part in aligned.items()}
    if overflown := next((key for key, tensor in written.items() if not tensor.float().isfinite().all()), None):
        raise UserError(f"The source's {overflown!r} is too large for {target[overflown].dtype}. Use a bf16 target.")
    resized = sum(part.shape != target[key].shape for key, part in aligned.items())
    log.info(f"Merged {len(written)} of the target's {len(target)} tensors, {resized} of them from another shape.")
    return dict(target) | written


def _check_sizes(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    small, large = read_spec(source), read_spec(target)
    if small.vocab_size != large.vocab_size:
        raise UserError(
            f"The source has {small.vocab_size:,} tokens and the target {large.vocab_size:,}; they must be the same. "
            "If one tokenizer only adds to the other, `infctx resize` grows the smaller model."
        )
    if small.n_layer > large.n_layer or small.n_embd > large.n_embd:
        raise UserError(
            f"The source ({small.n_layer} layers x {small.n_embd}) is deeper or wider than the target "
            f"({large.n_layer} layers x {large.n_embd}). Name the smaller model first."
        )
    if small.arch != large.arch:
        log.warning(
            f"The source is RWKV-{small.arch[1:]} and the target RWKV-{large.arch[1:]}. Tensors are matched by name, "
            "although they may not mean the same."
        )


def _aligned(part: Tensor, whole: Tensor) -> Tensor | None:
    """`part` with as many axes as `whole`, if it differs only by those of length 1, which converters drop or add."""
    if part.dim() == whole.dim():
        return part
    sizes = [size for size in part.shape if size != 1]
    if len(sizes) != sum(size != 1 for size in whole.shape):
        return None
    return part.reshape([1 if size == 1 else sizes.pop(0) for size in whole.shape])


def _written(part: Tensor, whole: Tensor, average: bool, stretch: bool) -> Tensor:
    exact = torch.float64 if whole.dtype == torch.float64 else torch.float32
    part, result = part.to(exact), whole.to(exact, copy=True)
    place = result
    for axis, room in enumerate(whole.shape):
        if stretch:
            part = _stretched(part, axis, room)
        else:
            place = place.narrow(axis, room // 2 - part.shape[axis] // 2, part.shape[axis])
    place.copy_((place + part) / 2 if average else part)
    return rounded(result, whole.dtype)


def _stretched(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Linear interpolation along one axis, which keeps the first and last entries."""
    if tensor.shape[axis] == size:
        return tensor
    moved = tensor.movedim(axis, -1)
    lines = F.interpolate(moved.reshape(1, -1, moved.shape[-1]), size, mode="linear", align_corners=True)
    return lines.reshape(*moved.shape[:-1], size).movedim(-1, axis)
