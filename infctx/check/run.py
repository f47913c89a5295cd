"""Goes the way of `fit` up to its first step, without loading the weights or starting other ranks."""

import contextlib
import math
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn

from infctx.check.disk import disk_use
from infctx.check.environment import describe_environment
from infctx.check.rows import saved_rows, slow_source, source_rows
from infctx.console import encodable
from infctx.errors import UserError
from infctx.ops.backends import explain_backend
from infctx.ops.devices import unseen_gpu
from infctx.training.checkpoint.choice import Resumption
from infctx.training.memory import MemoryEstimate, estimate_memory, free_on
from infctx.training.memory_advice import memory_advice
from infctx.training.summary import as_table, describe_run
from infctx.weights.read import read_checkpoint

_TIGHT = 0.85


class RunCheck:
    """A mistake that makes the rest pointless raises a UserError at once. The others are gathered in `problems`."""

    def __init__(self, module: Any, trainer: Any, datamodule: Any, color: bool) -> None:
        self.module, self.trainer, self.datamodule, self.color = module, trainer, datamodule, color
        self.problems: list[str] = []
        self._has_plan = False
        trainer.state.fn = TrainerFn.FITTING
        trainer.strategy.connect(module)
        module.trainer = datamodule.trainer = trainer
        trainer.datamodule = datamodule

    def machine(self) -> None:
        model, device = self.module.model, self.trainer.strategy.root_device
        backend = model.backend_on(device, self.trainer.compute_dtype)
        lines = describe_environment()
        lines["GPUs"] = unseen_gpu() or lines["GPUs"]
        _show("This machine", lines | {"Kernel": explain_backend(model.wkv_backend, backend, device)})

    def checkpoint_folders(self, resumed_from: str | None) -> None:
        if keeper := self.trainer.checkpoint_keeper:
            with self._gathering(), _leaving_no_new(keeper.directories.paths):
                keeper.directories.check(resumed_from, str(self.module.options.load_model))
            keeper.setup(self.trainer, self.module, "fit")  # Gives a folder to the entries that have none.

    def data(self) -> None:
        options, vocabulary = self.datamodule.options, self.module.model.spec.vocab_size
        unbuilt = None if options.streaming else slow_source(options, vocabulary, self.datamodule.resumed)
        self._has_plan = unbuilt is None
        print("\nThe data", flush=True)
        if self._has_plan:
            self.datamodule.setup("fit")
        if unbuilt or options.streaming:
            text = source_rows(unbuilt or options, vocabulary, self.color)
        else:
            text = saved_rows(self.datamodule.data, options, vocabulary, self.color)
        print(encodable(textwrap.indent(text, "  ")))

    def plan(self, resumption: Resumption) -> None:
        if not self._has_plan:
            print(
                "\nThe plan\n  The data takes a while to build. Run `infctx prepare`, then check again for the steps."
            )
            return
        resumption.check_data()
        self.module.setup("fit")
        if keeper := self.trainer.checkpoint_keeper:
            keeper.save_steps.includes(1, self.module.total_steps)
        if resumption.path:
            self.trainer.ckpt_path = str(resumption.path)
            progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            checkpoint = read_checkpoint(resumption.path, tensors=False)
            progress.total.completed = checkpoint["global_step"]
            self.module.record.resume_from(checkpoint)
            self.module.resume_schedules(checkpoint)
        print(f"\nThe plan\n{textwrap.indent(describe_run(self.module), '  ')}")

    def resources(self) -> None:
        needs = estimate_memory(self.module, self.trainer, self.datamodule)
        _show("Estimates", self._memory(needs) | self._disk(needs))
        if not self.module.options.bptt_learning and self.datamodule.longest_row is None:
            print("  With model.bptt_learning false, any sample longer than ctx_len needs MORE memory than this.")

    def _memory(self, needs: MemoryEstimate) -> dict[str, str]:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        host_free = free_on(torch.device("cpu"), trainer.num_devices)
        if device.type == "cuda":
            cards = getattr(trainer.strategy, "parallel_devices", None) or [device]
            free_on_card = min(free_on(card, trainer.num_devices) or 0 for card in cards)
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

    def _disk(self, needs: MemoryEstimate) -> dict[str, str]:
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
