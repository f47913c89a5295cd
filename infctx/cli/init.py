"""`infctx init`"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.cli.parser import SEED, ShortErrors, number
from infctx.errors import UserError
from infctx.weights.targets import check_file_target

if TYPE_CHECKING:
    from infctx.model.spec import ModelSpec

_VOCABULARIES = {"neox": 50277, "world": 65536, "bytes": 256}  # The official models' sizes, padding included.
_SMALLER = "Lower --n_layer, --n_embd or --vocab_size, or use a machine with more memory."


def init(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx init", description="Write a new, untrained model.")
    parser.add_argument(
        "--arch", default="v7", help="the generation: v7 (default), v6, v5 (which is v5.2), v5.1, v5.0 or v4"
    )
    parser.add_argument("--n_layer", type=number(int, 1), required=True, help="the number of layers")
    parser.add_argument("--n_embd", type=number(int, 1), required=True, help="the width")
    parser.add_argument(
        "--vocab_size", type=_vocabulary, default="neox", help="a number, neox (default), world or bytes"
    )
    parser.add_argument("--head_size", type=int, default=64, help="8 to 128; most inference programs need 64 (default)")
    parser.add_argument("--dim_ffn", type=number(int, 1), help="the channel mix's width; by default the official one")
    parser.add_argument("--emb-scale", type=number(float, 0), default=1e-4, help="the embedding's range (1e-4)")
    parser.add_argument("--seed", type=SEED, help="for the same weights every time")
    parser.add_argument("--skip-if-exists", action=argparse.BooleanOptionalAction, help="keep an existing file")
    parser.add_argument("--force", action="store_true", help="replace an existing file even if it is a trained model")
    parser.add_argument("--safe-init", action=argparse.BooleanOptionalAction, help="no effect: writing is always safe")
    parser.add_argument("output", type=Path, help="the .pth file to write")
    args = parser.parse_args(arguments)
    output = args.output.expanduser()
    if output.is_dir():
        raise UserError(f"{str(output)!r} is a folder. Name the .pth file to write.")
    if args.skip_if_exists and output.exists():
        print(f"{output} exists, so it was kept.")
        return
    check_file_target(output, {}, force=True)
    if output.exists() and not args.force and not _is_untrained(output):
        raise UserError(f"{str(output)!r} exists and is not an untrained model. Name a new file, or add --force.")

    import torch

    from infctx.model.rwkv import new_model
    from infctx.model.spec import new_spec
    from infctx.ops.devices import is_out_of_memory
    from infctx.ops.host_memory import free_memory
    from infctx.weights.write import save_model

    spec = new_spec(args.arch, args.n_layer, args.n_embd, args.vocab_size, args.head_size, args.dim_ffn)
    if (needed := _peak_bytes(spec)) > (free := free_memory() or 2**60):
        amount = f"about {needed / 1e9:,.1f} GB" if math.isfinite(needed) else "an impossible amount"
        raise UserError(f"This model needs {amount} of memory, and {free / 1e9:,.1f} GB are free. {_SMALLER}")
    torch.manual_seed(torch.seed() if args.seed is None else args.seed)
    verb = "Replaced" if output.exists() else "Wrote"
    try:
        # Converted in place, one tensor at a time, so that saving needs no second copy.
        save_model(new_model(spec, args.emb_scale).bfloat16(), output, torch.bfloat16)
    except (MemoryError, RuntimeError) as error:  # A limit such as ulimit -v is not in the figure above.
        if not is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory: this model needs about {needed / 1e9:,.1f} GB. {_SMALLER}") from error
    print(f"{verb} {output}: {spec}.")


def _peak_bytes(spec: "ModelSpec") -> float:
    """Count the fp32 weights, and two copies of the largest matrix for its QR decomposition. Nothing is allocated."""
    import torch

    from infctx.model.rwkv import RWKV

    if max(spec.n_layer, spec.n_embd, spec.vocab_size, spec.dim_ffn) > 2**29:  # torch could not even count that.
        return math.inf
    with torch.device("meta"):
        model = RWKV(replace(spec, n_layer=min(2, spec.n_layer)))
    sizes = [parameter.numel() for parameter in model.parameters()]
    block = sum(parameter.numel() for parameter in model.blocks[-1].parameters())
    return 4 * (sum(sizes) + block * (spec.n_layer - len(model.blocks)) + 2 * max(sizes))


def _is_untrained(path: Path) -> bool:
    from infctx.weights.read import read_weights

    try:
        weights = read_weights(path)
    except UserError:
        return False
    # Every one starts at zero. A run may have frozen some, and a merge may have filled only some.
    outputs = [name for name in weights if name.endswith(("att.output.weight", "ffn.value.weight"))]
    return bool(outputs) and not any(weights[name].any() for name in outputs)


def _vocabulary(text: str) -> int:
    if text.lower() not in _VOCABULARIES and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor one of {', '.join(_VOCABULARIES)}")
    return _VOCABULARIES.get(text.lower()) or int(text)
