"""The commands that run Lightning: fit, validate and check."""

import sys

from infctx.cli.notices import expand_and_set_level
from infctx.config.top_level import RunOptions
from infctx.console import exiting_on_broken_pipe, ignoring_output_errors

_CHECK_HELP = """\
usage: infctx check -c CONFIG [--model.ctx_len=4096 ...]

Try everything short of training: this machine and its kernels, the config, the model against the tokenizer, a few
rows, the plan, and the memory and disk that the run will need. It takes the arguments of `infctx fit`, and ends with
status 2 if that would fail. Data of up to 50 MB is built, which `fit` then reuses."""


def fit(arguments: list[str]) -> None:
    _run_lightning("fit", arguments)


def validate(arguments: list[str]) -> None:
    _run_lightning("validate", arguments)


@exiting_on_broken_pipe()
def check(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_CHECK_HELP)
        sys.exit(0)
    expanded = _checked(arguments)

    from infctx.cli.check import CheckCLI
    from infctx.cli.lightning_cli import run_lightning

    run_lightning(["fit", *expanded], CheckCLI)


@ignoring_output_errors()
def _run_lightning(subcommand: str, arguments: list[str]) -> None:
    expanded = _checked(arguments)

    from infctx.cli.lightning_cli import run_lightning

    run_lightning([subcommand, *expanded])


def _checked(arguments: list[str]) -> list[str]:
    """Before the slow imports, so that a mistake is reported at once."""
    expanded = expand_and_set_level(arguments)
    RunOptions.from_arguments(expanded).check_folder()
    if "lightning" not in sys.modules:
        from infctx.cli.early_check import check_values

        check_values(expanded)
    return expanded
