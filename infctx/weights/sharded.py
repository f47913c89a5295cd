"""Read the checkpoint directories of DeepSpeed and FSDP, on any machine and without running code from them.

The file `latest` names the subdirectory that holds the ranks' files. The result has the form of a checkpoint file's
content, with `LazyTensor` tensors, and with the optimizer's state under the parameters' names.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from infctx.errors import UserError
from infctx.weights.lazy import LazyTensor, Tensors, Weights
from infctx.weights.tensor_files import DamagedFileError, read_tensor_file, verify_archive

POINTER = "latest"
ZERO_UNTRAINED = "infctx_untrained"
"""The entry for the untrained tensors, in a ZeRO checkpoint that leaves out the base model."""
FSDP_RUN = "run.pt"
FSDP_SHARD = "shard-{}.pt"
_MAIN_FILES = (FSDP_RUN, "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")

_State = dict[str, object]
"""A parameter's optimizer state."""


def is_sharded_checkpoint(path: Path) -> bool:
    return (path / POINTER).is_file()


def content_directory(path: Path) -> Path:
    return path / (path / POINTER).read_text(encoding="utf-8", errors="replace").strip()


def read_sharded(path: Path, tensors: bool = True, verify: bool = True) -> dict[str, Any]:
    """Read a checkpoint, or without `tensors` only the first rank's main file. With `verify`, check every file."""
    directory = content_directory(path)
    main = next(filter(os.path.isfile, (directory / name for name in _MAIN_FILES)), None)
    if main is None:
        raise DamagedFileError(f"The checkpoint is incomplete: {str(directory)!r} holds no model. Copy it again.")
    content = _load(main)
    if not tensors:
        return content
    for file in sorted(directory.glob("*.pt")) if verify else ():
        verify_archive(file)
    try:
        weights, states = (_join_fsdp if main.name == FSDP_RUN else _join_zero)(directory, content)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"The files of the checkpoint {str(path)!r} do not fit together ({error!r}).") from error
    return content | {"state_dict": Weights(weights).stored, "optimizer_states": [{"state": states}]}


def _load(file: Path) -> dict[str, Any]:
    if not os.path.isfile(file):
        raise DamagedFileError(
            f"The checkpoint is incomplete: {str(file)!r} is missing. "
            "Copy the whole directory, with every rank's files."
        )
    return read_tensor_file(file, verify=False, skip_objects=True)


def _join_fsdp(directory: Path, run: dict[str, Any]) -> tuple[Tensors, dict[str, _State]]:
    """Join FSDP's shards, in which each rank has some rows of every parameter."""
    shards, shapes = [_load(directory / FSDP_SHARD.format(rank)) for rank in range(run["ranks"])], run["shapes"]
    weights = {name: LazyTensor(shapes[name], [shard["weights"][name] for shard in shards]) for name in shapes}
    states = {name: _joined([shard["state"][name] for shard in shards], shapes[name]) for name in shards[0]["state"]}
    return run["buffers"] | weights, states


def _joined(states: list[dict[str, Tensor]], shape: Sequence[int]) -> _State:
    """Join the ranks' optimizer states. Scalars, such as the step count, are the same on all ranks."""
    return {
        key: LazyTensor(shape, [state[key] for state in states]) if isinstance(value, Tensor) and value.dim() else value
        for key, value in states[0].items()
    }


def _join_zero(directory: Path, main: dict[str, Any]) -> tuple[Tensors, dict[str, _State]]:
    """Join ZeRO's shards. Trained weights come from the optimizer's fp32 copies, which are more exact."""

    def of_each_rank(prefix: str, kind: str) -> list[dict[str, Any]]:
        names = (f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(main["dp_world_size"]))
        return [_load(directory / name) for name in names]

    if main.get("param_shapes") is None:  # Saved without ZeRO, so the model is whole.
        return main["module"], {}
    prefix = "bf16_" if any(directory.glob("bf16_*_optim_states.pt")) else ""
    shards = [file["optimizer_state_dict"] for file in of_each_rank(prefix, "optim")]
    weights, states = dict(main.get(ZERO_UNTRAINED, main["module"])), {}
    is_stage_3 = "fp32_flat_groups" in shards[0]
    if is_stage_3 and ZERO_UNTRAINED not in main:
        weights = {name: weights[name] for name in main["buffer_names"]}
        if frozen := main.get("frozen_param_shapes"):
            fragments = [file["frozen_param_fragments"] for file in of_each_rank("", "model")]
            weights |= {name: LazyTensor(shape, [each[name] for each in fragments]) for name, shape in frozen.items()}

    # A parameter group is one flat vector, of which each rank has a piece.
    copies = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    optimizer = "optimizer_state_dict" if is_stage_3 else "base_optimizer_state"
    cut = _cut_each_piece if is_stage_3 else LazyTensor.cut
    paddings = shards[0].get("param_alignment_paddings")
    for group, shapes in enumerate(main["param_shapes"]):
        flat, start = LazyTensor((), [shard[copies][group] for shard in shards]), 0
        state = _joined([shard[optimizer]["state"].get(group, {}) for shard in shards], ())
        for (name, shape), gap in zip(shapes.items(), paddings[group] if paddings else [0] * len(shapes), strict=True):
            cuts = {key: cut(value, start, shape) for key, value in state.items() if isinstance(value, LazyTensor)}
            weights[name], states[name] = cut(flat, start, shape), state | cuts
            start += math.ceil(math.prod(shape) / len(shards)) if is_stage_3 else math.prod(shape) + gap
    return weights, states


def _cut_each_piece(flat: LazyTensor, start: int, shape: Sequence[int]) -> LazyTensor:
    """Cut a parameter out of a group in stage 3, where every rank has an equal shard of it, at the same offset."""
    end = start + math.ceil(math.prod(shape) / len(flat.pieces))
    return LazyTensor(shape, [piece[start:end] for piece in flat.pieces]).cut(0, shape)
