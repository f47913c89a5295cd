"""Put into the run folder whatever the config does not place itself."""

from jsonargparse import Namespace

from infctx.config.inherit import as_list
from infctx.config.top_level import RunOptions
from infctx.config.trainer_classes import UNPLACED


def placed(settings: Namespace, run: RunOptions) -> Namespace:
    """A copy of a subcommand's settings, with its logs in the run folder."""
    settings = settings.clone()
    if run.folder is None:
        return settings
    settings.trainer.default_root_dir = settings.trainer.default_root_dir or str(run.folder)
    for logger in as_list(settings.trainer.logger):
        arguments = getattr(logger, "init_args", Namespace())
        if "save_dir" in arguments and arguments.save_dir in (None, UNPLACED):
            arguments.save_dir = str(arguments.get("dir") or run.folder)
    return settings
