"""Runs tasks of lm-evaluation-harness on `harness.HarnessModel`. Only the run itself needs that package."""

import json
import logging
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Unpack

import numpy as np

from infctx.config.load import Config, ConfigSource, applying
from infctx.data.formats.types import Json
from infctx.errors import UserError, did_you_mean, first_line
from infctx.evaluate.measurement import Hardware, Result, Score, aligned, score_text
from infctx.evaluate.options import require_positive
from infctx.tokenizer.convert import tokenizer_files
from infctx.weights.load import ModelFiles

if TYPE_CHECKING:
    from lm_eval.api.task import Task
    from lm_eval.result_schema import EvalResults
    from lm_eval.tasks.manager import TaskDict

log = logging.getLogger(__name__)

_BOOTSTRAP_ITERATIONS = 1000
"""This gives a standard error to about 2%. The harness's 100,000 can take longer than the task."""
_LENGTH_COLUMN = "max_length"
"""Where RULER's rows keep the length that they were made for."""


@dataclass(frozen=True)
class TasksResult(Result):
    scores: list[Score]
    """One for each metric of each task and group."""

    def table(self) -> str:
        rows = [["Task", "Metric", "Value", "Std. error", "Rows", "Shots"]]
        for score in self.scores:
            counts = ("" if count is None else f"{count:,}" for count in (score.rows, score.num_fewshot))
            rows.append([score.task, score.metric, score_text(score.value), score_text(score.standard_error), *counts])
        return aligned(rows, left=2)

    def main_scores(self) -> list[Score]:
        return self.scores


def tasks(
    model: str | Path | ModelFiles,
    names: Sequence[str | Path],
    *,
    include_path: str | Path | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    lengths: Sequence[int] = (),
    metadata: Mapping[str, Json] | None = None,
    max_rows: int | None = None,
    row_scores: bool = False,
    batch_size: int | None = None,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    **hardware: Unpack[Hardware],
) -> TasksResult:
    """Run tasks of lm-evaluation-harness, given by name or as YAML files. The options are those of `--tasks`."""
    require_positive(max_rows=max_rows, lengths=min(lengths, default=None))
    if not names or isinstance(names, str | Path):
        raise UserError(f"The tasks are {names!r}. Give a list of names or YAML files, such as ['piqa'].")
    directory = Path(include_path).expanduser() if include_path else None
    if directory and not directory.is_dir():
        raise UserError(f"--include_path ({str(include_path)!r}) must be a directory of task files.")
    if not find_spec("lm_eval"):
        raise UserError('--tasks needs lm-evaluation-harness. Run `pip install "lm-eval[ruler]" transformers`.')
    from lm_eval import evaluate
    from lm_eval.utils import handle_non_serializable

    from infctx.evaluate.harness import HarnessModel

    with (
        applying(config, data_only=True) as config,
        TemporaryDirectory(prefix="infctx-evaluate-") as scratch,
        redirect_stdout(sys.stderr),
    ):
        lm = HarnessModel(model, tokenizer=tokenizer, config=config, batch_size=batch_size, **hardware)
        # RULER sizes its prompts with a tokenizer in Hugging Face's form.
        for name, text in tokenizer_files(lm.text_tokenizer, lm.setup.metadata.vocab_size, None).items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        metadata = {"tokenizer": scratch, **(metadata or {})}
        if lengths:
            metadata["max_seq_lengths"] = [*sorted(set(lengths))]
        loaded = _load([str(Path(name).expanduser()) for name in names], directory, metadata, num_fewshot)
        if lengths and not any(_LENGTH_COLUMN in task.eval_docs[0] for task in loaded["tasks"].values()):
            raise UserError("--lengths is for RULER's tasks, and none of these takes it. Remove it.")
        if any(task.OUTPUT_TYPE == "generate_until" for task in loaded["tasks"].values()):
            lm.require_one_device()
        results = evaluate(
            lm=lm,
            task_dict=loaded,
            samples={name: _first_rows(task, max_rows) for name, task in loaded["tasks"].items()} if max_rows else None,
            bootstrap_iters=_BOOTSTRAP_ITERATIONS,
            log_samples=row_scores,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat and lm.template.has_turns,
        )
    assert results is not None
    rows = [{"task": name, **row} for name, own in results.get("samples", {}).items() for row in own]
    return TasksResult(
        list(_scores(results)),
        tokenizer=lm.tokenizer_name,
        settings=lm.setup.settings(tasks=names, chat=chat, row_limit=max_rows),
        row_scores=json.loads(json.dumps(rows, default=handle_non_serializable)),
    )


def _load(names: list[str], directory: Path | None, metadata: dict[str, Json], num_fewshot: int | None) -> "TaskDict":
    """Load the tasks, with the seeds and the few-shot rules of the harness's own command."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
    from lm_eval.tasks import TaskManager

    files = [Path(name) for name in names if Path(name).is_file()]
    # Indexing the harness's own tasks takes seconds, and task files do not need it.
    needs_index = len(files) < len(names) or any(re.search(rb"(?m)^group:", file.read_bytes()) for file in files)
    log.info(f"Loading {', '.join(names)}.")
    manager = TaskManager(include_path=directory, include_defaults=needs_index, metadata=metadata)
    for name in names:
        if name not in manager.all_tasks and Path(name) not in files:
            hint = did_you_mean(name, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise UserError(f"{name!r} is neither a task of the harness nor a task's YAML file.{hint}")
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        loaded = manager.load(names)
    except Exception as error:  # A task runs its own code, and downloads its data.
        raise UserError(
            f"The harness cannot load {', '.join(names)}: {type(error).__name__}: {first_line(error)}\n"
            "Check the task's file, the packages that it needs, and the connection to its dataset."
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(
                f"The task {name!r} runs the code that the model writes. To allow that, pass HarnessModel to the "
                "harness yourself, as docs/evaluating.md shows."
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task {name!r} needs a model that reads images or audio. Leave it out.")
        if (own := task.get_config("num_fewshot")) != 0:  # A task that sets 0 takes no examples.
            task.set_config("num_fewshot", (own or 0) if num_fewshot is None else num_fewshot)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return loaded


def _first_rows(task: "Task", limit: int) -> list[int]:
    """Return the indices of the first rows of each length. The harness's own limit would leave only one length."""
    if _LENGTH_COLUMN not in task.eval_docs[0]:
        return list(range(min(limit, len(task.eval_docs))))
    seen, indices = Counter[int](), []
    for index, row in enumerate(task.eval_docs):
        seen[row[_LENGTH_COLUMN]] += 1
        if seen[row[_LENGTH_COLUMN]] <= limit:
            indices.append(index)
    return indices


def _scores(results: "EvalResults") -> Iterator[Score]:
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, filter_name = key.partition(",")
            is_absent_length = metric.isdigit() and value == -1  # RULER's mark for a length that was not run.
            if comma and not metric.endswith("_stderr") and isinstance(value, Real) and not is_absent_length:
                error = values.get(f"{metric}_stderr,{filter_name}")
                yield Score(
                    task,
                    metric if filter_name == "none" else f"{metric} ({filter_name})",
                    float(value),
                    float(error) if isinstance(error, Real) else None,
                    None if metric.isdigit() else values.get("sample_len"),  # It counts all lengths together.
                    results["n-shot"].get(task),
                )
