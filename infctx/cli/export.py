"""`infctx export`"""

from infctx.cli.parser import ShortErrors, add_mismatch_flag
from infctx.errors import UserError

_DTYPES = ("bf16", "fp32")


def export(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx export", description="Turn a checkpoint into a model, or convert a model.")
    parser.add_argument("checkpoint", help="a .ckpt, a folder that holds a last.ckpt, or any model")
    parser.add_argument("output", nargs="?", help="what to write; by default rwkv_model.pth beside the checkpoint")
    parser.add_argument(
        "dtype",
        nargs="?",
        choices=_DTYPES,
        help="bf16 (default) is half the size; fp32 is exact",
    )
    parser.add_argument(
        "--format",
        choices=["pth", "safetensors", "hf", "fla", "gguf", "adapter", "state"],
        help="pth, unless the output ends in .safetensors or .gguf. hf is a folder for transformers (RWKV-4), fla one "
        "for flash-linear-attention, and gguf a file for llama.cpp (both RWKV-6 and 7). All these have any LoRA merged "
        "in; adapter and state are the tuned part alone",
    )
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
        help="the model that a LoRA or state-tuning run started from, if it has moved; or the one for an adapter",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace a model that is no earlier export; export a run that diverged"
    )
    add_mismatch_flag(parser, "tokenizer, base_model")
    parser.add_argument("-d", "--debug", action="store_true", help="list the tensors written")
    args = parser.parse_intermixed_args(arguments)
    if args.dtype is None and args.output in (*_DTYPES, "fp16"):
        args.output, args.dtype = None, args.output
    if args.dtype == "fp16":
        raise UserError("Exporting as 'fp16' is not supported; choose bf16 or fp32.")

    from infctx.weights.export.checkpoint import export, written_shapes

    flags = {name: getattr(args, name) for name in ("format", "base", "tokenizer", "force", "template")}
    path = export(args.checkpoint, args.output, args.dtype or "bf16", **flags)
    if args.debug:
        for key, shape in written_shapes(path).items():
            print(f"{key:<39} {shape}")
    print(f"Wrote {path} ({args.dtype or 'bf16'}).")
