"""The commands that run Lightning: fit and validate."""

from infctx.cli.notices import expand_and_set_level
from infctx.options.run import RunOptions


def fit(arguments: list[str]) -> None:
    _run_lightning("fit", arguments)


def validate(arguments: list[str]) -> None:
    _run_lightning("validate", arguments)


def _run_lightning(subcommand: str, arguments: list[str]) -> None:
    # Checked before the slow imports, so that a misspelt key is reported at once.
    expanded = expand_and_set_level(arguments)
    RunOptions.from_arguments(expanded).check_folder()

    from infctx.cli.lightning_cli import run_lightning

    run_lightning([subcommand, *expanded])
