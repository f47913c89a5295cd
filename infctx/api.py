"""The Python API, which the commands call too. docs/python.md has examples.

Every function returns its result, logs to standard error, and raises `UserError` for a mistake in its inputs. A
`config` is the path of a YAML file, a dictionary with the same content, or a `Config`. Its `log_level` and
`allow_mismatch` apply during the call.

Torch is imported only once the config has been checked, so that `infctx --help` and config errors are fast.
"""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infctx.config.load import Config, ConfigSource, applying, load_config
from infctx.console import showing_logs
from infctx.errors import RunStopped, UserError
from infctx.evaluate.hardware import Hardware

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from infctx.bptt.objective import Objective
    from infctx.data.formats.types import Json
    from infctx.data.sources.in_memory import Rows
    from infctx.data.store.prepared import PreparedData
    from infctx.evaluate.compare import Result
    from infctx.evaluate.lambada import LambadaResult
    from infctx.evaluate.loss import LossResult
    from infctx.evaluate.passkey import PasskeyResult
    from infctx.evaluate.tasks import TasksResult
    from infctx.generate.api import Messages, TextModel
    from infctx.model.spec import ModelSpec
    from infctx.training.launch import TrainResult, ValidationResult
    from infctx.weights.load import ModelFiles

__all__ = [
    "Config",
    "LambadaResult",
    "LossResult",
    "ModelFiles",
    "Objective",
    "PasskeyResult",
    "PreparedData",
    "RunStopped",
    "TasksResult",
    "TextModel",
    "TrainResult",
    "UserError",
    "ValidationResult",
    "compare",
    "evaluate",
    "export",
    "generate",
    "init",
    "lambada",
    "load_config",
    "passkey",
    "prepare",
    "tasks",
    "train",
    "validate",
]

_IMPORTED_ON_DEMAND = {
    "LambadaResult": "infctx.evaluate.lambada",
    "LossResult": "infctx.evaluate.loss",
    "ModelFiles": "infctx.weights.load",
    "Objective": "infctx.bptt.objective",
    "PasskeyResult": "infctx.evaluate.passkey",
    "PreparedData": "infctx.data.store.prepared",
    "TasksResult": "infctx.evaluate.tasks",
    "TextModel": "infctx.generate.api",
    "TrainResult": "infctx.training.launch",
    "ValidationResult": "infctx.training.launch",
}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_DEMAND:
        return getattr(import_module(_IMPORTED_ON_DEMAND[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def init(
    output: str | Path,
    *,
    n_layer: int,
    n_embd: int,
    vocab_size: int,
    arch: str = "v7",
    head_size: int = 64,
    dim_ffn: int | None = None,
    emb_scale: float = 1e-4,
    seed: int | None = None,
    force: bool = False,
) -> "ModelSpec":
    """Write an untrained model, and return its sizes. Only with `force` does it replace a trained one.

    `vocab_size` is 65536 for the World tokenizer, 50277 for NeoX, and 256 for bytes.
    """
    from infctx.model.spec import new_spec
    from infctx.weights.edit import init_model

    with showing_logs():
        spec = new_spec(arch, n_layer, n_embd, vocab_size, head_size, dim_ffn)
        init_model(spec, output, emb_scale=emb_scale, seed=seed, force=force)
    return spec


def prepare(
    config: ConfigSource | Config, *, rows: "Rows | None" = None, validation_rows: "Rows | None" = None
) -> "PreparedData":
    """Tokenize the data of a config or a datapack, unless that is done already. `train` describes the rows."""
    with applying(config, data_only=True) as loaded:
        from infctx.weights.data_for_model import prepare_for_model

        return prepare_for_model(_with_rows(loaded, rows, validation_rows))


def train(
    config: ConfigSource | Config,
    *,
    rows: "Rows | None" = None,
    validation_rows: "Rows | None" = None,
    callbacks: "Sequence[Callback]" = (),
    objective: "Objective | None" = None,
) -> "TrainResult":
    """Train a model, as `infctx fit` does.

    Args:
        config: The run's settings.
        rows: The training data, as a `datasets.Dataset`, a `DatasetDict` or a list of dictionaries. The config then
            names no source, and needs no `data.data_path`.
        validation_rows: The data to validate on. Without it, `data.test_split` holds out some of the rows.
        callbacks: Lightning callbacks, which run after those of `trainer.callbacks`.
        objective: The loss to minimize, in place of next-token cross-entropy.

    Raises:
        UserError: If the config, the model or the data cannot be used, or the run diverges.
        RunStopped: After Ctrl-C or a scheduler's signal, once the run is saved.
    """
    with applying(config) as loaded:
        loaded = _checked_for_run(_with_rows(loaded, rows, validation_rows))

        from infctx.training import launch

        return launch.train(loaded, callbacks, objective)


def validate(
    config: ConfigSource | Config,
    *,
    rows: "Rows | None" = None,
    validation_rows: "Rows | None" = None,
    callbacks: "Sequence[Callback]" = (),
) -> "ValidationResult":
    """Measure the loss on the validation data, exactly as `train` does when it gets the same arguments."""
    with applying(config) as loaded:
        loaded = _checked_for_run(_with_rows(loaded, rows, validation_rows))

        from infctx.training import launch

        return launch.validate(loaded, callbacks)


def evaluate(
    model: "str | Path | ModelFiles",
    data: str | Path | None = None,
    *,
    rows: "Rows | None" = None,
    config: ConfigSource | Config = (),
    data_keys: Mapping[str, Any] | None = None,
    split: str | None = None,
    max_rows: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    row_scores: bool = False,
    device: str = "auto",
    precision: str | int | None = None,
    ctx_len: int = 1024,
    microbatch_size: int | None = None,
    devices: int = 1,
) -> "LossResult":
    """Measure a model's loss. Each document is scored whole, from an empty state or the model's tuned one.

    Args:
        model: A model file or checkpoint. `ModelFiles` adds a base model, an adapter or a state.
        data: A file or directory, all of which is scored.
        rows: A `datasets.Dataset` or a list of dictionaries, in place of `data`.
        config: A config or datapack whose test split is scored. With `data` or `rows`, it gives only their format.
        data_keys: Values for `data:` keys, like the command's `--data.KEY` flags, as in {"tokenizer": "world"}.
        split: test, train or all.
        max_rows: Score only the first N rows.
        window: Predict each token from at most this many tokens. Windows start every `stride` tokens (half a window).
        row_scores: Also return each document's loss and text.
        precision: bf16, 16, 32 or 64. By default the config's; without one, 16-bit on a GPU and 32 on a CPU.
        ctx_len: With `microbatch_size`, the size of one forward pass. They affect only speed and memory.
        devices: Split each pass over this many devices, from `device` on. On a CPU, they are processes.
    """
    from infctx.data.sources.in_memory import source_keys
    from infctx.evaluate.options import EvaluationConfig, Window

    if not isinstance(data, str | Path | None) or str(data).endswith((".yml", ".yaml")):
        raise UserError(f"data is {data!r:.60}, not the path of a data file. Pass rows as rows=, a config as config=.")
    if rows is not None and (data is not None or isinstance(rows, Mapping)):
        raise UserError("Pass one thing to score: the path of the data, or as rows= one Dataset or one list of rows.")
    windowing, hardware = Window.of(window, stride), Hardware(device, devices, precision, ctx_len, microbatch_size)
    overrides = {f"data.{key}": value for key, value in (data_keys or {}).items()}
    with applying(config, overrides, data_only=True) as loaded:
        path = data if rows is None else source_keys(rows)["source_data_dir"]
        settings = EvaluationConfig.from_config(loaded, None if path is None else str(path))
        settings.require_data()

        from infctx.evaluate.loss import evaluate_loss

        return evaluate_loss(
            model, settings, split=split, max_rows=max_rows, window=windowing, row_scores=row_scores, hardware=hardware
        )


def passkey(
    model: "str | Path | ModelFiles",
    *,
    lengths: Sequence[int] = (512, 1024, 2048, 4096, 8192),
    depths: Sequence[int] = (0, 25, 50, 75, 100),
    trials: int = 5,
    seed: int = 0,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    device: str = "auto",
    precision: str | int | None = None,
    ctx_len: int = 1024,
    microbatch_size: int | None = None,
    devices: int = 1,
) -> "PasskeyResult":
    """Hide `trials` keys at each depth (in percent) of prompts of each length, and count those that the model finds.

    The tokenizer defaults to the config's, and then to the model's own. `evaluate` describes the last arguments.
    """
    with applying(config, data_only=True) as loaded:
        from infctx.evaluate.passkey import evaluate_passkey

        hardware = Hardware(device, devices, precision, ctx_len, microbatch_size)
        return evaluate_passkey(model, lengths, depths, trials, seed, tokenizer, loaded, hardware)


def lambada(
    model: "str | Path | ModelFiles",
    file: str | Path,
    *,
    max_rows: int | None = None,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    device: str = "auto",
    precision: str | int | None = None,
    ctx_len: int = 1024,
    microbatch_size: int | None = None,
    devices: int = 1,
) -> "LambadaResult":
    """Measure how well a model predicts the last word of each `text` in a JSON Lines file, as RWKV-LM does."""
    with applying(config, data_only=True) as loaded:
        from infctx.evaluate.lambada import evaluate_lambada

        hardware = Hardware(device, devices, precision, ctx_len, microbatch_size)
        return evaluate_lambada(model, file, max_rows, tokenizer, loaded, hardware)


def tasks(
    model: "str | Path | ModelFiles",
    names: Sequence[str | Path],
    *,
    include_path: str | Path | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    lengths: Sequence[int] = (),
    metadata: "Mapping[str, Json] | None" = None,
    max_rows: int | None = None,
    row_scores: bool = False,
    batch_size: int | None = None,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    device: str = "auto",
    precision: str | int | None = None,
    ctx_len: int = 1024,
    microbatch_size: int | None = None,
    devices: int = 1,
) -> "TasksResult":
    """Run tasks of lm-evaluation-harness, given by name or as YAML files. The options are those of `--tasks`."""
    with applying(config, data_only=True) as loaded:
        from infctx.evaluate.tasks import TaskOptions, evaluate_tasks

        options = TaskOptions(names, include_path, num_fewshot, chat, lengths, metadata, max_rows, row_scores)
        hardware = Hardware(device, devices, precision, ctx_len, microbatch_size)
        return evaluate_tasks(model, options, batch_size, tokenizer, loaded, hardware)


def compare(results: "Mapping[str, Result]", plot: str | Path | None = None) -> str:
    """Return a table of several models' results of one kind, given by name. With `plot`, also draw them in one file."""
    from infctx.evaluate.compare import compare

    with showing_logs():
        return compare(results, plot)


def export(
    checkpoint: str | Path,
    output: str | Path | None = None,
    *,
    dtype: str = "bf16",
    format: str | None = None,
    base: str | Path | None = None,
    tokenizer: str | None = None,
    template: str | None = None,
    force: bool = False,
    config: ConfigSource | Config = (),
) -> Path:
    """Write a checkpoint or a model in the format that `format` or the output's suffix names, and return the path.

    The arguments are those of `infctx export`. Only `log_level` and `allow_mismatch` are taken from the config.
    """
    with applying(config, data_only=True):
        from infctx.weights.export.checkpoint import export

        return export(
            checkpoint, output, dtype, format=format, base=base, tokenizer=tokenizer, template=template, force=force
        )


def generate(
    model: "str | Path | ModelFiles",
    prompt: "str | Messages",
    *,
    max_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float = 0.7,
    seed: int | None = None,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    think: bool | None = None,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    device: str = "auto",
    precision: str | int | None = None,
) -> str:
    """Load a model, and continue a text or answer a list of messages. For many prompts, keep a `TextModel`.

    The tokenizer and the chat template are the config's if it has data keys, and otherwise those that training used.
    """
    with applying(config, data_only=True) as loaded:
        from infctx.generate.api import TextModel

        text_model = TextModel(model, tokenizer=tokenizer, config=loaded, device=device, precision=precision)
        sampling = {"temperature": temperature, "top_p": top_p}
        sampling |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
        return text_model.generate(prompt, max_tokens=max_tokens, seed=seed, stop_at_end=True, think=think, **sampling)


def _checked_for_run(config: Config) -> Config:
    config.data.require_data_path()
    config.check_directory()
    return config


def _with_rows(config: Config, rows: "Rows | None", validation_rows: "Rows | None") -> Config:
    if rows is None:
        if validation_rows is not None:
            raise UserError("validation_rows needs rows. For a source in the config, set data.validation_data_dir.")
        return config

    from infctx.data.rows_config import with_rows

    return with_rows(config, rows, validation_rows)
