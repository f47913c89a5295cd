"""The commands that write a model file: init, export, resize, and the merge of RWKV-v5/merge_model.py."""

import argparse
import os
from pathlib import Path

from infctx import api
from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.weights.export import DTYPES, FORMATS, generations

_VOCABULARIES = {"neox": 50277, "world": 65536, "bytes": 256}  # The official models' sizes, padding included.
_TOKENS = number(int, 1, 2**24)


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
    if args.skip_if_exists and output.is_file():
        print(f"{output} exists, so it was kept.")
        return

    verb = "Replaced" if output.exists() else "Wrote"
    names = ("arch", "n_layer", "n_embd", "vocab_size", "head_size", "dim_ffn", "emb_scale", "seed", "force")
    spec = api.init(output, **{name: getattr(args, name) for name in names})
    print(f"{verb} {output}: {spec}.")


def export(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx export", description="Turn a checkpoint into a model, or convert a model.")
    parser.add_argument(
        "checkpoint", help="any model, a .ckpt, or a run's directory: its last.ckpt, or its best after early stopping"
    )
    parser.add_argument("output", nargs="?", help="what to write; by default rwkv_model.pth beside the checkpoint")
    parser.add_argument(
        "dtype",
        nargs="?",
        type=str.lower,
        choices=DTYPES,
        help="bf16 (default) is half the size; fp32 is exact; q8_0, for GGUF only, halves bf16 again",
    )
    parser.add_argument("--format", choices=FORMATS, help=_formats_help())
    parser.add_argument(
        "--tokenizer",
        help="neox, world, bytes, or a Hugging Face name or path; by default the one that training used, or else the "
        "vocabulary's size decides",
    )
    parser.add_argument(
        "--template",
        help="chat, alpaca, completion, or a config file whose data keys give one; by default the one that training "
        "used, and the chat template if the data had any chats",
    )
    parser.add_argument(
        "--base",
        help="the model that a run of LoRA, MiSS or state tuning started from, if it has moved; or an adapter's",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace a model that is no earlier export; export a run that diverged"
    )
    add_mismatch_flag(parser, "tokenizer, base_model")
    parser.add_argument("-d", "--debug", action="store_true", help="list the tensors written")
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
    parser = ShortErrors(prog="merge_model.py", description="Write one model into another of its size or larger.")
    parser.add_argument("source", help="the model to take weights from")
    parser.add_argument("target", help="the model that gives the result its shape; its file stays as it is")
    parser.add_argument("output", help="the .pth file to write")
    parser.add_argument(
        "--write_mode",
        type=str.lower,
        choices=["overwrite", "average"],
        default="overwrite",
        help="take the source's values (default), or the mean of both models'",
    )
    parser.add_argument(
        "--resize_mode",
        type=str.lower,
        choices=["core", "reshape"],
        default="core",
        help="put a smaller tensor in the center of the target's (default), or interpolate it to that shape",
    )
    parser.add_argument("--skip-if-exists", action=argparse.BooleanOptionalAction, help="keep an existing output")
    parser.add_argument("--force", action="store_true", help="replace a model that is no earlier result of a merge")
    parser.add_argument("--safe-init", action=argparse.BooleanOptionalAction, help="no effect: writing is always safe")
    args = parser.parse_args(arguments)
    if args.skip_if_exists and os.path.isfile(os.path.expanduser(args.output)):
        print(f"{args.output} exists, so it was kept.")
        return

    from infctx.weights.edit import merge_models

    verb = "Replaced" if os.path.exists(os.path.expanduser(args.output)) else "Wrote"
    modes = {"average": args.write_mode == "average", "interpolate": args.resize_mode == "reshape"}
    print(f"{verb} {merge_models(args.source, args.target, args.output, force=args.force, **modes)}.")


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
