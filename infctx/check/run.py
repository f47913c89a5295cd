"""Build a run as `fit` does, and report on it, without loading the weights or starting other ranks."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from infctx.check.machine import PlannedMachine, describe_environment
from infctx.check.resources import check_disk, check_memory, room_on
from infctx.config.data import DataOptions
from infctx.config.load import Config, read_config
from infctx.console import counted, printable, without_warnings
from infctx.data.datapack.config import read_datapack
from infctx.data.prepare import holds_data_of, needs_building
from infctx.data.preview import first_rows, legend, render, render_answers
from infctx.data.sources.open import open_source
from infctx.data.store.dataset import holds_dataset
from infctx.data.store.directory import is_remote, local_directory
from infctx.data.store.fingerprint import ResumedRun
from infctx.data.store.prepared import PreparedData
from infctx.data.types import Tokenized
from infctx.errors import UserError, first_line
from infctx.model.spec import published_spec
from infctx.ops.backends import explain_backend
from infctx.tokenizer import Tokenizer, load_tokenizer, tokenizer_of_size
from infctx.training.callbacks.loggers import check_log_directories
from infctx.training.callbacks.samples import make_samples
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.launch import lightning_context
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.planning import build_run, set_up_run
from infctx.training.run import Run, RunSetup
from infctx.training.sizing import choose_sizes
from infctx.training.summary import as_table, describe_auto, describe_run
from infctx.training.trainer import TrainerClasses, build_trainer, hardware_of
from infctx.training.workload import Workload

_MOST_BYTES_TO_BUILD = 50e6
_ROWS, _TOKENS = 2, 120
_UNKNOWN = "Nothing says which tokenizer made these ids, so no rows are shown."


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
            gpus = f"{counted(len(run.hardware.local_devices), 'GPU')} of {machine.gpu_memory:g} GB"
            _show("The planned machine", f"{gpus}. Every figure is computed, not measured.")
        else:
            check_log_directories(trainer)
            backend = run.start.model.backend_on(run.hardware.device, run.hardware.compute_dtype)
            kernel = explain_backend(config.model.wkv_backend, backend, run.hardware.device)
            _show("This machine", describe_environment() | {"Kernel": kernel})
        if checkpoints := CheckpointCallback.of(trainer):
            if not (machine or spec):
                try:
                    checkpoints.directories.check(run)
                except UserError as error:
                    problems.append(str(error))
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
        room = room_on(run.hardware)
        sizes, estimate = choose_sizes(Workload(run), room)
        if isinstance(run, Run):
            make_samples(run)
            _show("The plan", describe_run(run, trainer, backend, sizes, estimate.keeps_weight_copies))
        else:
            lines = {"Model": run.spec, "Segments": sizes, "Auto": describe_auto(config, sizes)}
            _show("The plan", f"{missing}\n{as_table(lines)}")

        memory, memory_problems = check_memory(run, room, sizes, estimate)
        disk, disk_problems = check_disk(run, trainer, estimate)
        _show("Estimates", memory | {"Disk": disk})
        if not config.model.bptt_learning and run.longest_row is None:
            print("  With model.bptt_learning false, any sample longer than ctx_len needs MORE memory than this.")
        return [*problems, *memory_problems, *disk_problems]


def _show_data(setup: RunSetup, trainer: InfctxTrainer, color: bool) -> RunSetup:
    """Show a few rows. Return the whole `Run`, or only the setup if the data would take too long to build."""
    options, vocab_size = setup.data_options, setup.spec.vocab_size
    print("\nThe data", flush=True)
    unbuilt = None if options.streaming else _slow_source(options, vocab_size, setup.resumed_data)
    run = setup if unbuilt else build_run(setup, trainer)
    if isinstance(run, Run) and isinstance(run.data, PreparedData):
        rows = _saved_rows(run.data, options, vocab_size, color)
    else:
        rows = _source_rows(unbuilt or options, vocab_size, color)
    print(textwrap.indent(rows, "  "))
    return run


def _show(title: str, content: Mapping[str, object] | str) -> None:
    text = content if isinstance(content, str) else as_table(content)
    print(f"\n{title}\n{textwrap.indent(text, '  ')}", flush=True)


@without_warnings()  # Loading the data shows the same warnings later.
def _slow_source(options: DataOptions, vocab_size: int, resumed: ResumedRun | None) -> DataOptions | None:
    """Return the first source that is yet to be built, if building them all would take more than seconds."""
    parts, place = [options], options
    if options.datapack_config_path:
        datapack = read_datapack(read_config(options.datapack_config_path))
        mix = place = datapack.options
        is_settled = is_remote(mix.data_path) or (options.skip_datapath_setup and holds_dataset(local_directory(mix)))
        parts = [] if is_settled else [entry.options for entry in datapack.entries]
    if resumed and resumed.trains and not is_remote(place.data_path) and holds_data_of(resumed, local_directory(place)):
        return None  # The run opens that data, or stops.
    unbuilt = [part for part in parts if not is_remote(part.data_path) and needs_building(part, vocab_size)]
    files = [open_source(part, streaming=True).files for part in unbuilt]  # A dataset on the hub has none yet.
    is_quick = all(files) and sum(file.stat().st_size for file in chain(*files)) <= _MOST_BYTES_TO_BUILD
    return None if is_quick else unbuilt[0]


def _saved_rows(data: PreparedData, options: DataOptions, vocab_size: int, color: bool) -> str:
    """Render a few saved rows. Training needs no tokenizer for them, so a missing one is no failure."""
    if (name := data.tokenizer or options.tokenizer) in (None, "binidx"):
        return f"{_UNKNOWN} `infctx preview` takes a guess."
    try:
        tokenizer = load_tokenizer(str(name), auto_tokenizer=options.autoTokenizer)
    except UserError as error:
        return f"No rows are shown, since that needs their tokenizer. {first_line(error)}"
    samples = (data.train[int(row)] for row in np.unique(np.linspace(0, len(data.train) - 1, _ROWS, dtype=int)))
    rows = [Tokenized(row.tokens, row.mask, starts=row.starts) for row in samples]
    return _rendered(rows, tokenizer, vocab_size, color, options)


def _source_rows(options: DataOptions, vocab_size: int, color: bool) -> str:
    if options.tokenizer == "binidx" and not tokenizer_of_size(vocab_size):
        return _UNKNOWN
    rows, tokenizer, stats = first_rows(options, vocab_size, _ROWS)
    if not rows:
        raise UserError(f"No row is left to train on: {stats.summary()}. Change the setting named.")
    if (largest := max(int(row.tokens.max()) for row in rows)) >= vocab_size:
        raise UserError(f"The rows hold token {largest}, and the model has {vocab_size}. Check data.tokenizer.")
    omissions = f"\n\nOn the way to these rows: {stats.summary()}." if stats.has_omissions else ""
    return _rendered(rows, tokenizer, vocab_size, color, options) + printable(omissions)


def _rendered(rows: list[Tokenized], tokenizer: Tokenizer, vocab_size: int, color: bool, options: DataOptions) -> str:
    show = render_answers if options.preference_rows else render
    sizes = f"The {tokenizer.name} tokenizer has {tokenizer.vocab_size:,} tokens, and the model {vocab_size:,}."
    return "\n".join([sizes, legend(color), *(f"\n{show(row, tokenizer, color, _TOKENS)}" for row in rows)])
