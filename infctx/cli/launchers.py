"""The scripts of RWKV-infctx-trainer whose arguments differ from the `infctx` command that does their work."""

from infctx.cli import import_from_working_directory
from infctx.cli.generate import generate
from infctx.cli.models import init
from infctx.cli.parser import ShortErrors
from infctx.cli.training import prepare

_DRAGON_PROMPT = "\nThe survey team reached the hidden valley at dawn and found, to their amazement, a herd of dragons."


def init_model(arguments: list[str]) -> None:
    init(["--arch", "v5", "--force", *arguments])


def preload_datapath(arguments: list[str]) -> None:
    import_from_working_directory()
    has_bare_path = bool(arguments) and not arguments[0].startswith("-")
    # The script always builds: configs set skip_datapath_setup to keep `fit` from doing so.
    prepare([*(["-c"] if has_bare_path else []), *arguments, "--data.skip_datapath_setup=false"])


def dragon_test(arguments: list[str]) -> None:
    parser = ShortErrors(prog="dragon_test.py", description="Let a model continue a fixed prompt.")
    parser.add_argument("model", help="a .pth file or a checkpoint")
    parser.add_argument(
        "device", nargs="?", default="auto", help="such as 'cuda bf16', or 'cuda' for fp32; ref is greedy, on the CPU"
    )
    parser.add_argument("length", nargs="?", default="200", help="the number of tokens")
    args = parser.parse_args(arguments)
    device, _, dtype = args.device.partition(" ")
    precision = {"bf16": "bf16", "fp16": "16"}.get(dtype, "32")
    sampling = ["--device=cpu", "--temperature=0"] if device == "ref" else [f"--device={device}"]
    text = [f"--prompt={_DRAGON_PROMPT}", f"--max_tokens={args.length}", "--ignore_end"]
    generate([args.model, *text, f"--precision={precision}", *sampling])
