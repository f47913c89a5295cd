"""`infctx check`: `fit`'s own parser and classes, stopped before the first step."""

import os
import sys
from typing import Any

from infctx.check.run import RunCheck
from infctx.cli.lightning_cli import InfctxCLI
from infctx.errors import UserError
from infctx.training.optimizer import require_rate


class CheckCLI(InfctxCLI):
    def fit(self, ckpt_path: str | None, **modules: Any) -> None:
        colour = sys.stdout.isatty() and not os.getenv("NO_COLOR")
        check = RunCheck(self.model, self.trainer, self.datamodule, colour)
        self.model.open_model()
        check.machine()
        require_rate(self.model.options)
        ckpt_path = self._checkpoint(ckpt_path)
        if keeper := self.trainer.checkpoint_keeper:
            keeper.overwrites = self.config.fit.overwrite_checkpoints
        check.checkpoint_folders(ckpt_path)
        check.data()
        check.plan(ckpt_path)
        check.resources()
        print(flush=True)
        if check.problems:
            raise UserError("\nError: ".join(check.problems))
        print("No problem was found. To train, run the same command with `fit` in place of `check`.")
