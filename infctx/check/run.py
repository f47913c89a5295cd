"""Build a run as `fit` does, and report on it, without loading the weights or starting other ranks."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from infctx.check.environment import describe_environment
from infctx.check.machine import PlannedMachine
from infctx.check.resources import check_disk, check_memory, room_on
from infctx.check.rows import saved_rows, slow_source, source_rows
from infctx.config.load import Config
from infctx.console import counted
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError
from infctx.model.spec import published_spec
from infctx.ops.backends import Backend, explain_backend
from infctx.ops.devices import explain_unusable_gpu
from infctx.training.callbacks.loggers import check_log_directories
from infctx.training.callbacks.samples import make_samples
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.classes import TrainerClasses
from infctx.training.launch import lightning_context
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.planning import build_run, set_up_run
from infctx.training.run import Run, RunSetup
from infctx.training.sizes import Workload
from infctx.training.sizing import Choice, choose_sizes
from infctx.training.summary import as_table, describe_auto, describe_run
from infctx.training.trainer import build_trainer, hardware_of


def check_run(
    config: Config, color: bool = False, machine: PlannedMachine | None = None, size: str | None = None
) -> list[str]:
    """Print the report and return the problems. A mistake that makes the rest pointless raises a UserError at once.

    `machine` stands in for this one, and the published RWKV-7 of that `size` for the model's file.
    """
    spec = published_spec(size) if size else None
    if spec:
        if config.model.load_adapter or config.model.load_state:
            raise UserError(
                "--size cannot stand in for the model that model.load_adapter or model.load_state belongs to. "
                "Set model.lora_r or model.state_tuning in its place, which needs the same memory."
            )
        config = replace(config, model=replace(config.model, load_model=None))
    with lightning_context(config) as seed:
        trainer = build_trainer(TrainerClasses(machine.stand_in(config) if machine else config))
        hardware = machine.hardware(config.trainer, hardware_of(trainer)) if machine else None
        run = set_up_run(config, trainer, seed, trains=True, hardware=hardware, spec=spec)
        backend, problems = None, []
        if machine:
            gpus = counted(len(run.hardware.local_devices), "GPU")
            _show(
                "The planned machine", f"{gpus} of {machine.gpu_memory:g} GB. Every figure is computed, not measured."
            )
        else:
            check_log_directories(trainer)
            backend = _show_machine(run)
        if not (machine or spec):
            problems += _check_checkpoint_directories(run, trainer)
        if checkpoints := CheckpointCallback.of(trainer):
            checkpoints.place(trainer)

        missing = "The data takes a while to build. Run `infctx prepare`, then check again for the steps."
        try:
            run = _show_data(run, trainer, color)
        except UserError as error:
            if not (machine or spec):
                raise
            problems.append(str(error))
            missing = "Without the data, every segment is taken to be full."
            print("  It cannot be used: see the error below.")
        sizes, estimate = choose_sizes(Workload(run), room_on(run.hardware))
        if isinstance(run, Run):
            make_samples(run)
            _show("The plan", describe_run(run, trainer, backend, Choice(sizes, estimate.keeps_weight_copies)))
        else:
            lines = {"Model": run.spec, "Segments": sizes, "Auto": describe_auto(config, sizes)}
            _show("The plan", f"{missing}\n{as_table(lines)}")

        memory, memory_problems = check_memory(run, sizes, estimate)
        disk, disk_problems = check_disk(run, trainer, estimate)
        _show("Estimates", memory | disk)
        if not config.model.bptt_learning and run.longest_row is None:
            print("  With model.bptt_learning false, any sample longer than ctx_len needs MORE memory than this.")
        return [*problems, *memory_problems, *disk_problems]


def _show_machine(setup: RunSetup) -> Backend:
    model, hardware = setup.start.model, setup.hardware
    backend = model.backend_on(hardware.device, hardware.compute_dtype)
    machine = describe_environment()
    machine["GPUs"] = explain_unusable_gpu() or machine["GPUs"]
    _show("This machine", machine | {"Kernel": explain_backend(model.wkv_backend, backend, hardware.device)})
    return backend


def _check_checkpoint_directories(setup: RunSetup, trainer: InfctxTrainer) -> list[str]:
    if (checkpoints := CheckpointCallback.of(trainer)) is None:
        return []
    try:
        with _removing_created(checkpoints.directories.paths):
            checkpoints.check_directories(setup)
    except UserError as error:
        return [str(error)]
    return []


def _show_data(setup: RunSetup, trainer: InfctxTrainer, color: bool) -> RunSetup:
    """Show a few rows. Return the whole `Run`, or only the setup if the data would take too long to build."""
    options, vocab_size = setup.data_options, setup.spec.vocab_size
    print("\nThe data", flush=True)
    unbuilt = None if options.streaming else slow_source(options, vocab_size, setup.resumed_data)
    run = setup if unbuilt else build_run(setup, trainer)
    if isinstance(run, Run) and isinstance(run.data, PreparedData):
        rows = saved_rows(run.data, options, vocab_size, color)
    else:
        rows = source_rows(unbuilt or options, vocab_size, color)
    print(textwrap.indent(rows, "  "))
    return run


@contextlib.contextmanager
def _removing_created(directories: list[Path]) -> Iterator[None]:
    new = {path for directory in directories for path in (directory, *directory.parents) if not path.exists()}
    try:
        yield
    finally:
        for path in sorted(new, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()


def _show(title: str, content: Mapping[str, object] | str) -> None:
    text = content if isinstance(content, str) else as_table(content)
    print(f"\n{title}\n{textwrap.indent(text, '  ')}", flush=True)
