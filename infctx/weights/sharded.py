"""Read the checkpoint directories of DeepSpeed and FSDP, on any machine and without running code from them.

The file `latest` names the subdirectory that holds the ranks' files. The result has the form of a checkpoint file's
content, with `LazyTensor` tensors, and with the optimizer's state under the parameters' names.
"""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.weights.lazy import LazyTensor
from infctx.weights.tensor_files import DamagedFileError, read_tensor_file, verify_archive

POINTER = "latest"
ZERO_UNTRAINED = "infctx_untrained"
"""The entry for the untrained tensors, in a ZeRO checkpoint that leaves out the base model."""
FSDP_RUN = "run.pt"
FSDP_SHARD = "shard-{}.pt"
_MAIN_FILES = (FSDP_RUN, "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")


def is_sharded_checkpoint(path: Path) -> bool:
    return (path / POINTER).is_file()


def content_directory(path: Path) -> Path:
    return path / (path / POINTER).read_text(encoding="utf-8", errors="replace").strip()


def read_sharded(path: Path, tensors: bool = True, verify: bool = True) -> dict[str, Any]:
    """Read a checkpoint, or without `tensors` only the first rank's main file. With `verify`, check every file."""
    directory = content_directory(path)
    main = next(filter(os.path.isfile, (directory / name for name in _MAIN_FILES)), None)
    if main is None:
        raise DamagedFileError(
            f"The checkpoint {str(path)!r} is incomplete: {str(directory)!r} holds no model's state."
        )
    if tensors and verify:
        for file in sorted(directory.glob("*.pt")):
            verify_archive(file)
    content = _load(main)
    if not tensors:
        return content
    try:
        weights, states = (_join_fsdp if main.name == FSDP_RUN else _join_zero)(directory, content)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"The files of the checkpoint {str(path)!r} do not fit together ({error!r}).") from error
    return content | {"state_dict": weights, "optimizer_states": [{"state": states}]}


def _load(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise DamagedFileError(
            f"The checkpoint is incomplete: {str(file)!r} is missing. "
            "Copy the whole directory, with every rank's files."
        )
    return read_tensor_file(file, verify=False, skip_objects=True)


_Joined = tuple[dict[str, LazyTensor], dict[str, dict[str, Any]]]


def _join_fsdp(directory: Path, run: dict[str, Any]) -> _Joined:
    """Join FSDP's shards, in which each rank has some rows of every parameter."""
    shards = [_load(directory / FSDP_SHARD.format(rank)) for rank in range(run["ranks"])]
    weights = {name: LazyTensor.of(buffer) for name, buffer in run["buffers"].items()}
    weights |= {
        name: LazyTensor(shape, [shard["weights"][name] for shard in shards]) for name, shape in run["shapes"].items()
    }
    states = {
        name: _join_states([shard["state"][name] for shard in shards], run["shapes"][name])
        for name in shards[0]["state"]
    }
    return weights, states


def _join_states(states: list[dict[str, Any]], shape: Sequence[int]) -> dict[str, Any]:
    """Join a parameter's optimizer states. Scalars, such as the step count, are the same on all ranks."""
    return {
        key: LazyTensor(shape, [state[key] for state in states]) if isinstance(value, Tensor) and value.dim() else value
        for key, value in states[0].items()
    }


def _join_zero(directory: Path, main: dict[str, Any]) -> _Joined:
    """Join ZeRO's shards. Trained weights come from the optimizer's fp32 copies, which are more exact."""
    weights = {name: LazyTensor.of(tensor) for name, tensor in main["module"].items()}
    if main.get("param_shapes") is None:  # Saved without ZeRO, so the model is whole.
        return weights, {}
    prefix = "bf16_" if any(directory.glob("bf16_*_optim_states.pt")) else ""
    ranks = range(main["dp_world_size"])
    shards = [
        _load(directory / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
        for rank in ranks
    ]
    is_stage_3 = "fp32_flat_groups" in shards[0]
    if ZERO_UNTRAINED in main:
        weights = {name: LazyTensor.of(tensor) for name, tensor in main[ZERO_UNTRAINED].items()}
    elif is_stage_3:
        weights = {name: weights[name] for name in main["buffer_names"]}
        if frozen := main.get("frozen_param_shapes"):
            mains = [_load(directory / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
            for name, shape in frozen.items():
                weights[name] = LazyTensor(shape, [each["frozen_param_fragments"][name] for each in mains])
    states = {}
    for name, master, state in (_stage_3_parts if is_stage_3 else _stage_1_and_2_parts)(main["param_shapes"], shards):
        weights[name], states[name] = master, state
    return weights, states


_Parts = Iterator[tuple[str, LazyTensor, dict[str, Any]]]


def _stage_1_and_2_parts(groups: list[dict[str, torch.Size]], shards: list[dict[str, Any]]) -> _Parts:
    """Split each group's flat vector, of which each rank has one partition, into its parameters."""
    for index, shapes in enumerate(groups):
        masters = LazyTensor((), [shard["single_partition_of_fp32_groups"][index] for shard in shards])
        state = _join_states([shard["base_optimizer_state"]["state"].get(index, {}) for shard in shards], ())
        paddings = shards[0].get("param_alignment_paddings")
        gaps = paddings[index] if paddings else [0] * len(shapes)
        sizes = [math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True)]
        for (name, shape), start in zip(shapes.items(), accumulate(sizes, initial=0), strict=False):
            cuts = {key: value.cut(start, shape) for key, value in state.items() if isinstance(value, LazyTensor)}
            yield name, masters.cut(start, shape), state | cuts


def _stage_3_parts(groups: list[dict[str, torch.Size]], shards: list[dict[str, Any]]) -> _Parts:
    """Join each parameter from its equal shards. A rank stores its shards of a group end to end."""
    for index, shapes in enumerate(groups):
        masters = [shard["fp32_flat_groups"][index] for shard in shards]
        state = _join_states([shard["optimizer_state_dict"]["state"].get(index, {}) for shard in shards], ())
        start = 0
        for name, shape in shapes.items():
            shard_range = slice(start, start := start + math.ceil(math.prod(shape) / len(shards)))
            cuts = {
                key: LazyTensor(shape, [piece[shard_range] for piece in value.pieces]).cut(0, shape)
                for key, value in state.items()
                if isinstance(value, LazyTensor)
            }
            yield name, LazyTensor(shape, [master[shard_range] for master in masters]).cut(0, shape), state | cuts
