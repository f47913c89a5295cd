"""The `infctx` command: picks a subcommand, and prints a user's mistake as a short message."""

import sys
from collections.abc import Callable
from importlib import import_module

from infctx.cli import notices
from infctx.errors import UserError, did_you_mean
from infctx.mismatch import allowing

# Each runs the function of its own name in the module given here, which is imported only then.
_COMMANDS = {
    "demo": ("demo", "train a small model from nothing in a few minutes, on any CPU"),
    "init": ("init", "write a new, untrained model"),
    "preview": ("data", "show a few rows as the model will see them, and what of them is trained"),
    "prepare": ("data", "tokenize a config's data ahead of the run"),
    "check": ("training", "try everything short of training, and estimate the memory and disk that a run needs"),
    "fit": ("training", "train: infctx fit -c CONFIG [--model.ctx_len=4096 ...]"),
    "validate": ("training", "measure the loss on a config's test rows"),
    "plot": ("plot", "draw the loss, rate, gradient norm and speed of one or more runs"),
    "evaluate": ("evaluate", "measure a model's loss on any data, by position too, or run a passkey test"),
    "export": ("export", "turn a checkpoint into a .pth file, or another format"),
    "resize": ("reshape", "grow a model's vocabulary, to make room for new tokens"),
    "generate": ("generate", "continue a text, or chat"),
}


def main(arguments: list[str] | None = None) -> None:
    run(_dispatch, sys.argv[1:] if arguments is None else arguments)


def run(command: Callable[[list[str]], None], arguments: list[str]) -> None:
    """Run a command with its notices on standard error, and end the process if the user made a mistake."""
    try:
        with notices.shown(), allowing():
            command(arguments)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: infctx COMMAND [--help | ARGUMENTS]\n\nTrain RWKV language models on samples of any length.\n")
        print("\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _COMMANDS.items()))
        sys.exit(0 if arguments else 2)
    name = arguments[0]
    if name == "--version":
        from importlib.metadata import version

        print(f"infctx {version('infctx')}")
        return
    if name not in _COMMANDS:
        raise UserError(f"{name!r} is not a command.{did_you_mean(name, _COMMANDS) or ' `infctx --help` lists them.'}")
    getattr(import_module(f"infctx.cli.{_COMMANDS[name][0]}"), name)(arguments[1:])
