"""The commands that make a model file from others: resize, and the merge of RWKV-v5/merge_model.py."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.cli.parser import ShortErrors, add_mismatch_flag, number
from infctx.errors import UserError
from infctx.weights.export_record import ExportRecord, Kind
from infctx.weights.targets import check_file_target

if TYPE_CHECKING:
    from torch import Tensor

    from infctx.weights.metadata import TokenizerMetadata

_TOKENS = number(int, 1, 2**24)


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
    output = _checked_output(args.output, [args.model], Kind.RESIZE, args.force)

    from infctx.tokenizer import load_tokenizer
    from infctx.weights.metadata import ModelMetadata, check_growth, describe, metadata_for
    from infctx.weights.resize import with_vocabulary

    tokenizer = load_tokenizer(args.tokenizer) if args.tokenizer else None
    if args.tokenizer is not None and not (tokenizer and tokenizer.vocab_size):
        raise UserError(f"--tokenizer {args.tokenizer!r} has no vocabulary. Give --vocab_size instead.")
    weights = _read(args.model, output)
    old_size = len(weights["emb.weight"])
    new_size = tokenizer.vocab_size if tokenizer else args.vocab_size or old_size + args.add_tokens
    grown, model = with_vocabulary(weights, new_size), ModelMetadata.read(old_size, args.model)
    usage = metadata_for(model, None)
    if tokenizer:
        check_growth(model, tokenizer)
        usage = replace(describe(tokenizer, {}), template=model.recorded.template)
    _save(grown, usage, output, Kind.RESIZE)
    print(
        f"Wrote {output}: the vocabulary grew from {old_size:,} to {new_size:,} tokens.\n"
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
        help="put a smaller tensor in the centre of the target's (default), or interpolate it to that shape",
    )
    parser.add_argument("--skip-if-exists", action=argparse.BooleanOptionalAction, help="keep an existing output")
    parser.add_argument("--force", action="store_true", help="replace a model that is no earlier result of a merge")
    parser.add_argument("--safe-init", action=argparse.BooleanOptionalAction, help="no effect: writing is always safe")
    args = parser.parse_args(arguments)
    if args.skip_if_exists and os.path.isfile(os.path.expanduser(args.output)):
        print(f"{args.output} exists, so it was kept.")
        return
    output = _checked_output(args.output, [args.source, args.target], Kind.MERGE, args.force)

    from infctx.weights.merge import merged_weights

    average, stretch = args.write_mode == "average", args.resize_mode == "reshape"
    weights = merged_weights(_read(args.source, output), _read(args.target, output), average=average, stretch=stretch)
    verb = "Replaced" if output.exists() else "Wrote"
    _save(weights, None, output, Kind.MERGE)
    print(f"{verb} {output}.")


def _checked_output(name: str, inputs: list[str], kind: Kind, force: bool) -> Path:
    output = Path(os.path.expanduser(name))
    if name.endswith(("/", os.sep)):
        raise UserError(f"{name!r} is a folder. Name the .pth file to write.")
    if output.suffix in (".safetensors", ".gguf"):
        raise UserError(f"{name!r} would hold a .pth file. Name it so, and convert it with `infctx export`.")
    check_file_target(output, dict.fromkeys(inputs, "an input"), kind=kind, force=force)
    return output


def _read(path: str, output: Path) -> dict[str, "Tensor"]:
    """The tensors in their own shapes and dtypes, once they are known to make up a model."""
    from infctx.model.building import empty_model
    from infctx.weights.load import interpret_file
    from infctx.weights.read import CHECKPOINT_KEY, find_file, read_file

    record = read_file(find_file(path), tensors=False).get(CHECKPOINT_KEY, {})
    if record.get("tuning"):  # Such a checkpoint holds only what was trained, so its starting model is an input too.
        check_file_target(output, {record["base_model"]: "an input"}, force=True)

    def checked(weights: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        empty_model(weights)
        return {key: tensor.detach() for key, tensor in weights.items()}

    return interpret_file(path, checked)


def _save(weights: Mapping[str, "Tensor"], usage: "TokenizerMetadata | None", path: Path, kind: Kind) -> None:
    from infctx.weights.metadata import write_metadata
    from infctx.weights.write import save_pth

    save_pth(weights, path, ExportRecord(kind))
    write_metadata(usage, path)
