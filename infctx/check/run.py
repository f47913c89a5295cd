"""Goes the way of `fit` up to its first step, without loading the weights or starting other ranks."""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn

from infctx.check.disk import disk_use
from infctx.check.environment import describe_environment
from infctx.data.datapack import read_datapack
from infctx.data.first_rows import first_rows
from infctx.data.preview import legend, render
from infctx.data.remote import is_remote
from infctx.data.sources import open_source
from infctx.data.storage import holds_dataset
from infctx.errors import UserError
from infctx.ops.backends import explain_backend
from infctx.ops.host_memory import free_memory, resident_memory
from infctx.options.config_file import data_options, read_config
from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer, load_tokenizer
from infctx.training.memory import Needs, estimate_needs
from infctx.training.memory_advice import memory_advice
from infctx.training.report import as_table, describe_run
from infctx.weights.read import read_checkpoint

_MOST_BYTES_TO_BUILD = 50e6
_ROWS, _TOKENS = 2, 120
_TIGHT = 0.85


class RunCheck:
    """A mistake that makes the rest pointless raises a UserError at once. The others are gathered in `problems`."""

    def __init__(self, module: Any, trainer: Any, datamodule: Any, colour: bool) -> None:
        self.module, self.trainer, self.datamodule, self.colour = module, trainer, datamodule, colour
        self.problems: list[str] = []
        self._has_plan = False
        trainer.state.fn = TrainerFn.FITTING
        trainer.strategy.connect(module)
        module.trainer = datamodule.trainer = trainer
        trainer.datamodule = datamodule

    def machine(self) -> None:
        model, device = self.module.model, self.trainer.strategy.root_device
        backend = model.backend_on(device, self.trainer.product_dtype)
        _show("This machine", describe_environment() | {"Kernel": explain_backend(model.wkv_backend, backend, device)})

    def checkpoint_folders(self, resumed_from: str | None) -> None:
        if keeper := self.trainer.checkpoint_keeper:
            folders = [Path(saver.dirpath).expanduser() for saver in keeper.savers if saver.dirpath]
            with self._gathering(), _leaving_no_new(folders):
                keeper.check_folders(resumed_from, str(self.module.options.load_model))
            with warnings.catch_warnings(action="ignore"):
                for saver in keeper.savers:  # Gives a folder to those that have none.
                    saver.setup(self.trainer, self.module, "fit")

    def data(self) -> None:
        options, vocabulary = self.datamodule.options, self.module.model.spec.vocab_size
        slow_source = None if options.streaming else _slow_source(options)
        self._has_plan = slow_source is None
        print("\nThe data", flush=True)
        if self._has_plan:
            self.datamodule.setup("fit")
        if self._has_plan and not options.streaming:
            train, name = self.datamodule.data.train, self.datamodule.data.tokenizer or options.tokenizer
            rows: list[Any] = [train[int(row)] for row in np.unique(np.linspace(0, len(train) - 1, _ROWS, dtype=int))]
            tokenizer: Tokenizer | None = None
            if name not in (None, "binidx"):
                tokenizer = load_tokenizer(name, auto_tokenizer=options.autoTokenizer)
        else:
            rows, tokenizer, account = first_rows(slow_source or options, vocabulary, _ROWS)
            if not rows:
                raise UserError(f"No row is left to train on: {account.summary()}. Change the setting named.")
            if (largest := max(int(row.tokens.max()) for row in rows)) >= vocabulary:
                raise UserError(f"The rows hold token {largest}, and the model has {vocabulary}. Check data.tokenizer.")
        if tokenizer is None:
            print(
                "  Nothing says which tokenizer made these ids, so no rows are shown. `infctx preview` takes a guess."
            )
            return
        print(f"  The {tokenizer.name} tokenizer has {tokenizer.vocab_size:,} tokens, and the model {vocabulary:,}.")
        texts = [f"\n{render(row, tokenizer, self.colour, _TOKENS)}" for row in rows]
        print(textwrap.indent("\n".join([legend(self.colour), *texts]), "  "))

    def plan(self, resumed_from: str | None) -> None:
        if not self._has_plan:
            print(
                "\nThe plan\n  The data takes a while to build. Run `infctx prepare`, then check again for the steps."
            )
            return
        self.module.setup("fit")
        if keeper := self.trainer.checkpoint_keeper:
            keeper.save_steps.includes(1, self.module.total_steps)
        if resumed_from:
            self.trainer._checkpoint_connector._ckpt_path = resumed_from
            progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            progress.total.completed = read_checkpoint(Path(resumed_from), tensors=False)["global_step"]
        print(f"\nThe plan\n{textwrap.indent(describe_run(self.module), '  ')}")

    def resources(self) -> None:
        needs = estimate_needs(self.module, self.trainer, self.datamodule)
        _show("Estimates", self._memory(needs) | self._disk(needs))

    def _memory(self, needs: Needs) -> dict[str, str]:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        host_free = None if (free := free_memory()) is None else (free + resident_memory()) / trainer.num_devices
        if device.type == "cuda":
            cards = getattr(trainer.strategy, "parallel_devices", None) or [device]
            # The estimate includes the context that asking has made.
            free_on_card = min(torch.cuda.mem_get_info(card)[0] for card in cards) + needs.device["program"] / 2
            places = {"Memory": (needs.device, free_on_card), "Host memory": (needs.host, host_free)}
        else:
            places = {"Memory": (needs.device, host_free)}
        lines = {}
        for label, (parts, room) in places.items():
            total, shown = sum(parts.values()), (f"{part} {_size(size)}" for part, size in parts.items() if size >= 5e6)
            verdict = "" if room is None else f", of {_size(room)} free" + " (TIGHT)" * (_TIGHT < total / room <= 1)
            lines[label] = f"{_size(total)} for each device{verdict}\n{', '.join(shown)}" if total else ""
            if room is not None and total > room:
                remedy = "Use a strategy without offload, or lower model.boundary_memory_gb."
                self.problems.append(
                    f"{label}: each device needs about {_size(total)}, and {_size(room)} are free.\n"
                    + (memory_advice(self.module, trainer) if label == "Memory" else remedy)
                )
        return lines

    def _disk(self, needs: Needs) -> dict[str, str]:
        steps = self.trainer.steps_per_epoch(self.datamodule.rows_per_epoch) if self._has_plan else None
        uses, lines = disk_use(self.trainer, needs, getattr(self.module, "total_steps", None), steps), []
        for use in uses:
            count = f"up to {use.count:,} at a time" if math.isfinite(use.count) else "ALL are kept"
            total = f" = {_size(use.needed)}" if math.isfinite(use.count) else f": room for {use.free // use.each:,.0f}"
            lines.append(f"checkpoints of {_size(use.each)}, {count}{total}, of {_size(use.free)} free")
        for use in uses:
            needed = sum(other.needed for other in uses if other.folder == use.folder)
            if needed > use.free + _held_in(use.folder):
                self.problems.append(
                    f"The checkpoints need {_size(needed)}, and {_size(use.free)} are free for {str(use.folder)!r}. "
                    "Keep fewer (the callback's save_top_k), or set its dirpath or run_dir to a larger disk."
                )
                break
        return {"Disk": "\n".join(lines) or "no checkpoint will be saved"}

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems.append(str(error))


def _slow_source(options: DataOptions) -> DataOptions | None:
    """The first source that is yet to be built, if building them all would take more than seconds."""
    parts = [options]
    if options.datapack_config_path:
        datapack = read_datapack(read_config(options.datapack_config_path), data_options)
        parts = [] if _is_saved(datapack.options) else [entry.options for entry in datapack.entries]
    unbuilt = [part for part in parts if part.source and not (part.skip_datapath_setup or _is_saved(part))]
    files = [open_source(part, streaming=True).files for part in unbuilt]  # A data set on the hub has none yet.
    is_quick = all(files) and sum(file.stat().st_size for file in chain(*files)) <= _MOST_BYTES_TO_BUILD
    return None if is_quick else unbuilt[0]


def _is_saved(options: DataOptions) -> bool:
    """A remote one is taken to be."""
    return is_remote(options.data_path) or holds_dataset(Path(str(options.data_path)).expanduser())


@contextlib.contextmanager
def _leaving_no_new(folders: list[Path]) -> Iterator[None]:
    new = {path for folder in folders for path in (folder, *folder.parents) if not path.exists()}
    try:
        yield
    finally:
        for path in sorted(new, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()


def _held_in(folder: Path) -> int:
    """By checkpoints that this run goes on from or replaces. Hard links count once."""
    files = [file.stat() for entry in folder.glob("*.ckpt") for file in (entry, *entry.rglob("*")) if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def _size(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"


def _show(title: str, lines: Mapping[str, object]) -> None:
    print(f"\n{title}\n{textwrap.indent(as_table(lines), '  ')}", flush=True)
