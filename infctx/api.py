"""The Python API, which the commands call too. docs/python.md has examples.

Every function returns its result, logs to standard error, and raises `UserError` for a mistake in its inputs. A
`config` is the path of a YAML file, a dictionary with the same content, or a `Config`. Its `log_level` and
`allow_mismatch` apply during the call. Torch is imported on demand, so that `--help` and config errors are fast.
"""

# ruff: noqa: F401

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.config.load import Config, ConfigSource, applying, load_config
from infctx.errors import RunStopped, UserError

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from infctx.bptt.objective import Objective
    from infctx.data.in_memory import Rows
    from infctx.data.store.prepared import PreparedData
    from infctx.evaluate.compare import compare
    from infctx.evaluate.lambada import LambadaResult, lambada
    from infctx.evaluate.loss import LossResult, evaluate
    from infctx.evaluate.passkey import PasskeyResult, passkey
    from infctx.evaluate.tasks import TasksResult, tasks
    from infctx.generate.api import Messages, TextModel
    from infctx.training.launch import TrainResult, ValidationResult
    from infctx.weights.edit import init
    from infctx.weights.export.checkpoint import export
    from infctx.weights.load import ModelFiles

_IMPORTED_ON_DEMAND = {
    "infctx.bptt.objective": ["Objective"],
    "infctx.data.store.prepared": ["PreparedData"],
    "infctx.evaluate.compare": ["compare"],
    "infctx.evaluate.lambada": ["LambadaResult", "lambada"],
    "infctx.evaluate.loss": ["LossResult", "evaluate"],
    "infctx.evaluate.passkey": ["PasskeyResult", "passkey"],
    "infctx.evaluate.tasks": ["TasksResult", "tasks"],
    "infctx.generate.api": ["TextModel"],
    "infctx.training.launch": ["TrainResult", "ValidationResult"],
    "infctx.weights.edit": ["init"],
    "infctx.weights.export.checkpoint": ["export"],
    "infctx.weights.load": ["ModelFiles"],
}
_MODULE_OF = {name: module for module, names in _IMPORTED_ON_DEMAND.items() for name in names}

__all__ = ["generate", "load_config", "prepare", "train", "validate"]
__all__ += ["Config", "RunStopped", "UserError", *_MODULE_OF]


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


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
    """Train a model, as `infctx fit` does. After Ctrl-C or a scheduler's signal, it saves and raises `RunStopped`.

    Args:
        rows: The training data, as a `datasets.Dataset`, a `DatasetDict` or a list of dictionaries. The config then
            names no source, and needs no `data.data_path`.
        validation_rows: The data to validate on. Without it, `data.test_split` holds out some of the rows.
        callbacks: Lightning callbacks, which run after those of `trainer.callbacks`.
        objective: The loss to minimize, in place of next-token cross-entropy.
    """
    with _starting_run(config, rows, validation_rows) as loaded:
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
    with _starting_run(config, rows, validation_rows) as loaded:
        from infctx.training import launch

        return launch.validate(loaded, callbacks)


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


@contextmanager
def _starting_run(
    config: ConfigSource | Config, rows: "Rows | None", validation_rows: "Rows | None"
) -> Iterator[Config]:
    with applying(config) as loaded:
        loaded = _with_rows(loaded, rows, validation_rows)
        loaded.data.require_data_path()
        loaded.check_directory()
        yield loaded


def _with_rows(config: Config, rows: "Rows | None", validation_rows: "Rows | None") -> Config:
    if rows is None:
        if validation_rows is not None:
            raise UserError("validation_rows needs rows. For a source in the config, set data.validation_data_dir.")
        return config

    from infctx.data.in_memory import with_rows

    return with_rows(config, rows, validation_rows)
