"""The commands that run Lightning: fit and validate."""

import sys

from infctx.cli.notices import expand_and_set_level
from infctx.options.run import RunOptions


def fit(arguments: list[str]) -> None:
    _run_lightning("fit", arguments)


def validate(arguments: list[str]) -> None:
    _run_lightning("validate", arguments)


def _run_lightning(subcommand: str, arguments: list[str]) -> None:
    # Checked before the slow imports, so that a mistake is reported at once.
    expanded = expand_and_set_level(arguments)
    RunOptions.from_arguments(expanded).check_folder()
    if "lightning" not in sys.modules:
        from infctx.cli.early_check import check_values

        check_values(expanded)

    from infctx.cli.lightning_cli import run_lightning

    run_lightning([subcommand, *expanded])
