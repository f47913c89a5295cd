"""`infctx check`: `fit`'s own parser and classes, stopped before the first step."""

from typing import Any

from infctx.check.run import RunCheck
from infctx.cli.lightning_cli import InfctxCLI
from infctx.console import wants_color
from infctx.errors import UserError
from infctx.training.callbacks.loggers import check_log_folders


class CheckCLI(InfctxCLI):
    def fit(self, ckpt_path: str | None, **modules: Any) -> None:
        check = RunCheck(self.model, self.trainer, self.datamodule, wants_color())
        self.model.open_model()
        check_log_folders(self.trainer)
        check.machine()
        ckpt_path = self._begin_fit(ckpt_path)
        check.checkpoint_folders(ckpt_path)
        self._suit_data_to_model(ckpt_path)
        check.data()
        check.plan(self.resumption)
        check.resources()
        print(flush=True)
        if check.problems:
            raise UserError("\nError: ".join(check.problems))
        print("No problem was found. To train, run the same command with `fit` in place of `check`.")
