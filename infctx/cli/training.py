"""The commands that run Lightning: fit, validate and check. They read the config before importing it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from infctx import api
from infctx.cli.config_flags import ConfigParser
from infctx.cli.parser import number
from infctx.config.load import Config
from infctx.console import exiting_on_broken_pipe, ignoring_output_errors, wants_color
from infctx.errors import UserError

_CHECK_HELP = """\
usage: infctx check -c CONFIG [--gpu-memory GB [--gpus N]] [--size SIZE] [--model.ctx_len=4096 ...]

Try everything short of training: this machine and its kernels, the config, the model against the tokenizer, a few
rows, the plan, and the memory and disk that the run will need. It takes the arguments of `infctx fit`, and ends with
status 2 if that would fail. Data of up to 50 MB is built, which `fit` then reuses.

To plan for a machine or a model that you do not have yet:
  --gpu-memory GB  estimate for GPUs with this much memory each, in place of this machine
  --gpus N         how many of them a node has (default: trainer.devices, or 1)
  --size SIZE      a published RWKV-7 in place of model.load_model: 0.1B, 0.4B, 1.5B, 2.9B, 7.2B or 13.3B"""


@ignoring_output_errors()
def fit(arguments: list[str]) -> None:
    config, _ = _read(ConfigParser("fit", "Train a model."), arguments)
    with exiting_when_stopped():
        api.train(config)


@ignoring_output_errors()
def validate(arguments: list[str]) -> None:
    config, _ = _read(ConfigParser("validate", "Measure the loss on a config's test rows."), arguments)
    with exiting_when_stopped():
        api.validate(config)


@exiting_on_broken_pipe()
def check(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_CHECK_HELP)
        sys.exit(0)
    parser = ConfigParser("check", "")
    parser.add_argument("--gpu-memory", type=number(float, 1, 10_000))
    parser.add_argument("--gpus", type=number(int, 1, 1024))
    parser.add_argument("--size")
    config, own = _read(parser, arguments)
    if own.gpus and not own.gpu_memory:
        raise UserError("--gpus needs --gpu-memory, as in --gpu-memory 24. For this machine, set trainer.devices.")

    from infctx.check.machine import PlannedMachine
    from infctx.check.run import check_run

    machine = PlannedMachine(own.gpu_memory, own.gpus) if own.gpu_memory else None
    problems = check_run(config, wants_color(), machine, own.size)
    print(flush=True)
    if problems:
        raise UserError("\nError: ".join(problems))
    if machine or own.size:
        print("It fits, by the estimate. Check again once you have the machine and the model.")
    else:
        print("No problem was found. To train, run the same command with `fit` in place of `check`.")


@contextmanager
def exiting_when_stopped() -> Iterator[None]:
    """Exit with the status that the signal would have given, so that a scheduler sees that the run is unfinished."""
    try:
        yield
    except api.RunStopped as stopped:
        sys.exit(128 + stopped.signal)


def _read(parser: ConfigParser, arguments: list[str]) -> tuple[Config, argparse.Namespace]:
    config, own = parser.read(arguments)
    if own.print_config is None:
        config.data.require_data_path()
        config.check_directory()
        return config, own

    from infctx.training.classes import TrainerClasses
    from infctx.training.launch import lightning_context

    with lightning_context(config):
        resolved = TrainerClasses(config).resolved_config()
    parser.print_config(config if own.print_config == "skip_default" else resolved, own)
    sys.exit(0)
