"""The `infctx` command: picks a subcommand, and prints a user's mistake as a short message."""

import sys
from collections.abc import Callable
from importlib import import_module

from infctx.console import error_text, guarded_streams, showing_logs
from infctx.errors import RunStopped, UserError, allowing, did_you_mean

# Each runs the function of its own name in the module given here, which is imported only then.
_COMMANDS = {
    "demo": ("demo", "train a small model from nothing in a few minutes, on any CPU"),
    "new": ("new", "write a config from a recipe, such as lora; without a name, list the recipes"),
    "init": ("models", "write a new, untrained model"),
    "preview": ("training", "show a few rows as the model will see them, and what of them is trained"),
    "prepare": ("training", "tokenize a config's data ahead of the run"),
    "check": ("training", "try everything short of training, and estimate the memory and disk that a run needs"),
    "fit": ("training", "train: infctx fit -c CONFIG [--model.ctx_len=4096 ...]"),
    "validate": ("training", "measure the loss on a config's validation rows"),
    "plot": ("plot", "plot the loss, learning rate, gradient norm and speed of one or more runs"),
    "evaluate": ("evaluate", "measure models' loss on any data, or run benchmarks or a passkey test"),
    "export": ("models", "turn a checkpoint into a .pth file, or another format"),
    "resize": ("models", "grow a model's vocabulary, to make room for new tokens"),
    "generate": ("generate", "continue a text, or chat"),
}
# These read a config, which may name the user's own code. The others must not import a downloaded model's files.
_READ_CONFIGS = ("preview", "prepare", "check", "fit", "validate", "evaluate")


def main(arguments: list[str] | None = None) -> None:
    run(_dispatch, sys.argv[1:] if arguments is None else arguments)


def run(command: Callable[[list[str]], None], arguments: list[str]) -> None:
    """Run a command with its log messages on standard error, and end the process if the user made a mistake."""
    with guarded_streams():
        try:
            with showing_logs(), allowing():
                command(arguments)
        except UserError as error:
            sys.stderr.write(error_text(error))
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)
        except RunStopped as stopped:  # The status that the signal would have given tells a scheduler to run it again.
            sys.exit(128 + stopped.signal)


def import_from_working_directory() -> None:
    """Find the user's modules as `python -m infctx` does, but last, so that none can hide an installed one."""
    if "" not in sys.path and not sys.flags.safe_path:
        sys.path.append("")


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
    if name in _READ_CONFIGS:
        import_from_working_directory()
    getattr(import_module(f"infctx.cli.{_COMMANDS[name][0]}"), name)(arguments[1:])
