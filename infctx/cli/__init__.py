"""The `infctx` command: picks a subcommand, and prints a user's mistake as a short message."""

import logging
import os
import sys
from collections.abc import Callable
from importlib import import_module

from infctx.errors import UserError, did_you_mean

# Each runs the function of its own name in the module given here, which is imported only then.
_COMMANDS = {
    "demo": ("demo", "train a small model from nothing in a few minutes, on any CPU"),
    "init": ("models", "write a new, untrained model"),
    "preview": ("data", "show a few rows as the model will see them, and what of them is trained"),
    "prepare": ("data", "tokenize a config's data ahead of the run"),
    "fit": ("training", "train: infctx fit -c CONFIG [--model.ctx_len=4096 ...]"),
    "validate": ("training", "measure the loss on a config's test rows"),
    "export": ("models", "turn a checkpoint into a .pth file"),
    "generate": ("models", "continue a text"),
}
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def main(arguments: list[str] | None = None) -> None:
    run(_dispatch, sys.argv[1:] if arguments is None else arguments)


def run(command: Callable[[list[str]], None], arguments: list[str]) -> None:
    """Run a command with its notices on standard error, and end the process if the user made a mistake."""
    logger, handler = logging.getLogger("infctx"), _NoticeHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        command(arguments)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: infctx COMMAND [--help | ARGUMENTS]\n\nTrain RWKV language models on samples of any length.\n")
        print("\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _COMMANDS.items()))
        sys.exit(0 if arguments else 2)
    name = arguments[0]
    if name not in _COMMANDS:
        raise UserError(f"{name!r} is not a command.{did_you_mean(name, _COMMANDS) or ' `infctx --help` lists them.'}")
    getattr(import_module(f"infctx.cli.{_COMMANDS[name][0]}"), name)(arguments[1:])


class _NoticeHandler(logging.Handler):
    """Writes above the progress bar, and on one process per machine unless the matter is a rank's own (an error)."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        local_rank = next((os.environ[name] for name in _LOCAL_RANK_VARIABLES if name in os.environ), "0")
        if local_rank == "0" or record.levelno >= logging.ERROR:
            prefix = "Note: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
