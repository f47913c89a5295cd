"""`infctx export`"""

from infctx.cli.parser import ShortErrors
from infctx.errors import UserError

_DTYPES = ("bf16", "fp32")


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
