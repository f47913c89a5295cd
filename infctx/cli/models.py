"""The commands that work on model files: init, export and generate."""

import argparse
import logging
from pathlib import Path

from infctx.cli.parser import ShortErrors, number
from infctx.errors import UserError

log = logging.getLogger(__name__)

_VOCABULARIES = {"neox": 50277, "world": 65536, "bytes": 256}  # The official models' sizes, padding included.
_DTYPES = ("bf16", "fp32")
_SEED = number(int, 0, 2**63 - 1)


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
    parser.add_argument("--seed", type=_SEED, help="for the same weights every time")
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
    if output.exists() and not args.force and not _is_untrained(output):
        raise UserError(f"{str(output)!r} exists and is not an untrained model. Name a new file, or add --force.")

    import torch

    from infctx.model.rwkv import new_model
    from infctx.model.spec import new_spec
    from infctx.weights.write import save_model

    spec = new_spec(args.arch, args.n_layer, args.n_embd, args.vocab_size, args.head_size, args.dim_ffn)
    torch.manual_seed(torch.seed() if args.seed is None else args.seed)
    verb = "Replaced" if output.exists() else "Wrote"
    save_model(new_model(spec, args.emb_scale), output, torch.bfloat16)
    print(f"{verb} {output}: {spec}.")


def _is_untrained(path: Path) -> bool:
    from infctx.weights.read import read_weights

    try:
        return not read_weights(path)["blocks.0.att.output.weight"].any()
    except (UserError, KeyError):
        return False


def _vocabulary(text: str) -> int:
    if text.lower() not in _VOCABULARIES and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor one of {', '.join(_VOCABULARIES)}")
    return _VOCABULARIES.get(text.lower()) or int(text)


def export(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx export", description="Turn a checkpoint into a model file.")
    parser.add_argument("checkpoint", help="a .ckpt, or a folder that holds a last.ckpt")
    parser.add_argument("output", nargs="?", help="the file to write; by default rwkv_model.pth beside the checkpoint")
    parser.add_argument("dtype", nargs="?", choices=_DTYPES, help="bf16 (default) is half the size; fp32 is exact")
    parser.add_argument(
        "--format",
        choices=["pth", "adapter", "state"],
        default="pth",
        help="pth (default) is the whole model, with any LoRA merged in; the others are the tuned part alone",
    )
    parser.add_argument(
        "--base",
        help="the model that a LoRA or state-tuning run started from, if it has moved; or the one for an adapter",
    )
    parser.add_argument("-d", "--debug", action="store_true", help="list the tensors written")
    args = parser.parse_intermixed_args(arguments)
    if args.dtype is None and args.output in (*_DTYPES, "fp16"):
        args.output, args.dtype = None, args.output
    if args.dtype == "fp16":
        raise UserError("Exporting as 'fp16' is not supported; choose bf16 or fp32.")

    from infctx.weights.adapters import read_adapter
    from infctx.weights.export import export
    from infctx.weights.read import read_weights

    path = export(args.checkpoint, args.output, args.dtype or "bf16", args.format, args.base)
    if args.debug:
        for key, tensor in (read_adapter(path).tensors if path.is_dir() else read_weights(path)).items():
            print(f"{key:<40}{tuple(tensor.shape)}")
    print(f"Wrote {path} ({args.dtype or 'bf16'}).")


def generate(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx generate", description="Continue a text, printing it as it is written.")
    parser.add_argument("model", help="a .pth file or a checkpoint")
    parser.add_argument("--prompt", required=True, help="the text to continue")
    parser.add_argument(
        "--max_tokens", "--max-tokens", type=number(int, 0), default=200, help="at most this many (200)"
    )
    parser.add_argument(
        "--temperature", type=number(float, 0), default=1.0, help="0 always takes the likeliest token (1)"
    )
    parser.add_argument(
        "--top_p",
        "--top-p",
        type=number(float, 0, 1),
        default=0.7,
        help="draw from the likeliest tokens that together have this probability (0.7)",
    )
    parser.add_argument("--seed", type=_SEED, help="for the same text every time")
    parser.add_argument(
        "--tokenizer",
        help="neox, world, bytes, or a Hugging Face name or path; by default the vocabulary's size decides",
    )
    parser.add_argument("--state", help="a file from `export --format state` to start from")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument("--ignore_end", "--ignore-end", action="store_true", help="go on past the end of a document")
    args = parser.parse_args(arguments)

    from infctx.generate import generate_text, pick_device
    from infctx.tokenizer import default_tokenizer, load_tokenizer
    from infctx.weights.load import load_model

    model = load_model(args.model, device=pick_device(args.device), state=args.state)
    tokenizer = load_tokenizer(args.tokenizer or default_tokenizer(model.spec.vocab_size))
    pieces = generate_text(
        model,
        tokenizer,
        args.prompt,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        seed=args.seed,
        stop_at_end=not args.ignore_end,
    )
    print(args.prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
