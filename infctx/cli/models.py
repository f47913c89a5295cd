"""The commands that write a model file: init, export, resize, and the merge of RWKV-v5/merge_model.py."""

import argparse
import os
from functools import partial
from pathlib import Path

from infctx import api
from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.weights.export import DTYPES, FORMATS, generations

_VOCABULARIES = {"neox": 50277, "world": 65536, "bytes": 256}  # The official models' sizes, padding included.
_TOKENS = number(int, 1, 2**24)


def init(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx init", description="Write a new, untrained model.")
    add, positive = parser.add_argument, number(int, 1)
    add("--arch", default="v7", help="the generation: v7 (default), v6, v5 (which is v5.2), v5.1, v5.0 or v4")
    add("--n_layer", type=positive, required=True, help="the number of layers")
    add("--n_embd", type=positive, required=True, help="the width")
    add("--vocab_size", type=_vocabulary, default="neox", help="a number, neox (default), world or bytes")
    add("--head_size", type=int, default=64, help="8 to 128; most inference programs need 64 (default)")
    add("--dim_ffn", type=positive, help="the channel mix's width; by default the official one")
    add("--emb-scale", type=number(float, 0), default=1e-4, help="the embedding's range (1e-4)")
    add("--seed", type=SEED, help="for the same weights every time")
    add("--force", action="store_true", help="replace an existing file even if it is a trained model")
    _add_output_flags(parser)
    args = parser.parse_args(arguments)
    output = Path(args.output).expanduser()
    if args.skip_if_exists and output.is_file():
        print(f"{output} exists, so it was kept.")
        return

    verb = "Replaced" if output.exists() else "Wrote"
    names = ("arch", "n_layer", "n_embd", "vocab_size", "head_size", "dim_ffn", "emb_scale", "seed", "force")
    spec = api.init(output, **{name: getattr(args, name) for name in names})
    print(f"{verb} {output}: {spec}.")


def export(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx export", description="Turn a checkpoint into a model, or convert a model.")
    add = parser.add_argument
    add("checkpoint", help="any model, a .ckpt, or a run's directory: its last.ckpt, or its best after early stopping")
    add("output", nargs="?", help="what to write; by default rwkv_model.pth beside the checkpoint")
    add("dtype", nargs="?", type=str.lower, choices=DTYPES, help="bf16 (default); fp32 is exact; q8_0 is for GGUF only")
    add("--format", choices=FORMATS, help=_formats_help())
    add("--tokenizer", help="neox, world, bytes, or a Hugging Face name or path; by default the model's own")
    add("--template", help="chat, alpaca, completion, or a config whose data keys give one; by default training's")
    add("--base", help="an adapter's model; or the one that a run of LoRA, MiSS or state tuning started from, if moved")
    add("--force", action="store_true", help="replace a model that is no earlier export; export a run that diverged")
    add_mismatch_flag(parser, "tokenizer, base_model")
    add("-d", "--debug", action="store_true", help="list the tensors written")
    args = parser.parse_args(arguments)
    if args.dtype is None and str(args.output).lower() in (*DTYPES, "fp16"):
        args.output, args.dtype = None, args.output.lower()

    flags = {name: getattr(args, name) for name in ("format", "base", "tokenizer", "force", "template")}
    dtype = args.dtype or "bf16"
    path = api.export(args.checkpoint, args.output, dtype=dtype, **flags)
    if args.debug:
        from infctx.weights.export.checkpoint import written_shapes

        for key, shape in written_shapes(path, args.format, dtype).items():
            print(f"{key:<39} {shape}")
    print(f"Wrote {path} ({dtype}).")


def resize(arguments: list[str]) -> None:
    parser = ShortErrors(
        prog="infctx resize",
        description="Grow a model's vocabulary. The old tokens keep their logits, and the new ones start unlikely.",
    )
    parser.add_argument("model", help="a model or a checkpoint")
    parser.add_argument("output", help="the .pth file to write")
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--vocab_size", "--vocab-size", type=_TOKENS, help="the new size")
    size.add_argument("--add_tokens", "--add-tokens", type=_TOKENS, help="how many tokens to add to the model's")
    size.add_argument("--tokenizer", help="take the size of this one: a Hugging Face name or path, neox or world")
    parser.add_argument("--force", action="store_true", help="replace a model that is no earlier result of resize")
    add_mismatch_flag(parser, "tokenizer")
    args = parser.parse_args(arguments)

    from infctx.weights.edit import resize_model

    flags = {name: getattr(args, name) for name in ("vocab_size", "add_tokens", "tokenizer", "force")}
    old_size, new_size = resize_model(args.model, args.output, **flags)
    print(
        f"Wrote {Path(args.output).expanduser()}: the vocabulary grew from {old_size:,} to {new_size:,} tokens.\n"
        f"To train the new ones, set data.tokenizer to {args.tokenizer or 'the tokenizer that has them'}."
    )


def merge(arguments: list[str]) -> None:
    description = "Write one model into another of its size or larger. Each mode's first choice is its default."
    parser = ShortErrors(prog="merge_model.py", description=description)
    add, mode = parser.add_argument, partial(parser.add_argument, type=str.lower)
    add("source", help="the model to take weights from")
    add("target", help="the model that gives the result its shape; its file stays as it is")
    mode("--write_mode", choices=["overwrite", "average"], default="overwrite", help="the source's values, or the mean")
    mode("--resize_mode", choices=["core", "reshape"], default="core", help="center a smaller tensor, or interpolate")
    add("--force", action="store_true", help="replace a model that is no earlier result of a merge")
    _add_output_flags(parser)
    args = parser.parse_args(arguments)
    if args.skip_if_exists and os.path.isfile(os.path.expanduser(args.output)):
        print(f"{args.output} exists, so it was kept.")
        return

    from infctx.weights.edit import merge_models

    verb = "Replaced" if os.path.exists(os.path.expanduser(args.output)) else "Wrote"
    modes = {"average": args.write_mode == "average", "interpolate": args.resize_mode == "reshape"}
    print(f"{verb} {merge_models(args.source, args.target, args.output, force=args.force, **modes)}.")


def _add_output_flags(parser: ShortErrors) -> None:
    """Add the arguments that RWKV-infctx-trainer's init_model.py and merge_model.py share."""
    parser.add_argument("output", help="the .pth file to write")
    parser.add_argument("--skip-if-exists", action=argparse.BooleanOptionalAction, help="keep an existing output")
    parser.add_argument("--safe-init", action=argparse.BooleanOptionalAction, help="no effect: writing is always safe")


def _formats_help() -> str:
    summaries = (
        f"{name}: {format.summary}" + (f" ({generations(format.architectures)})" if format.architectures else "")
        for name, format in FORMATS.items()
    )
    return f"{'; '.join(summaries)}. The default is the output's suffix, or pth. A model has any adapter merged in"


def _vocabulary(text: str) -> int:
    if text.lower() not in _VOCABULARIES and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor one of {', '.join(_VOCABULARIES)}")
    return _VOCABULARIES.get(text.lower()) or int(text)
