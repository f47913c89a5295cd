"""Mistakes that Lightning's classes report with a traceback while they are being built."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from infctx.errors import UserError, first_line


@contextmanager
def explaining_set_up_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:  # A logger or a callback whose library is optional.
        raise UserError(f"A class under trainer: needs a package that is not installed. {first_line(error)}") from error
    except RuntimeError as error:
        tasks = int(os.environ.get("SLURM_NTASKS", 1))
        if tasks == 1 or "SLURM_NTASKS_PER_NODE" in os.environ:
            raise
        raise UserError(
            f"This SLURM job has --ntasks={tasks} but no --ntasks-per-node, so its ranks cannot be placed.\n"
            "Replace --ntasks with --nodes (trainer.num_nodes) and --ntasks-per-node (trainer.devices), and start "
            "infctx with srun. For more CPU cores, use --cpus-per-task."
        ) from error
