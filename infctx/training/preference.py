"""Preference tuning in a run: the reference's log-probabilities, the checks before training, and the metrics."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from infctx.bptt.examples import Example
from infctx.bptt.preference import Answers, PreferenceStep, Scores, preference_loss
from infctx.config.preference import PreferenceOptions, objectives_for
from infctx.data.sampler import epoch_steps
from infctx.data.store.dataset import Split
from infctx.data.store.prepared import PreparedData
from infctx.data.types import Sample
from infctx.errors import UserError
from infctx.training.passes import ValidationReport
from infctx.training.run import Run
from infctx.weights.read import CHECKPOINT_KEY

log = logging.getLogger(__name__)

METRICS = ("margin", "accuracy", "chosen_loss", "rejected_loss")


class PreferenceTuning:
    """Scores a run's rows. The reference model is never kept: its log-probabilities are, in every checkpoint."""

    def __init__(self, run: Run, score: Callable[[list[Example]], ValidationReport]) -> None:
        self._run, self._options, self._score = run, run.config.model, score
        self._reference: dict[str, Tensor] = {}
        """`Scores.reference` for all rows of each split."""

    def score_reference(self) -> None:
        """Call this before each step. The first call scores all rows, while the model is still the starting one."""
        if self._reference or not self._options.needs_reference:
            return
        splits = {"test": self._run.data.test}
        if self._run.trains and (train := self._run.train_split):
            splits["train"] = train
        rows = sum(map(len, splits.values()))
        log.info(f"Scoring all {rows:,} rows once with the starting model, which is the reference.")
        is_hidden = self._run.hardware.topology.data_rank > 0 or None
        with tqdm(desc="Reference", total=rows, unit=" rows", disable=is_hidden, leave=False) as bar:
            self._reference = {name: self._score_split(split, bar) for name, split in splits.items()}

    def step(self, samples: list[Sample]) -> PreferenceStep:
        answers = Answers.of(samples)
        return PreferenceStep(self._options, answers, self._of("train", samples), self._losses(answers.mismatched))

    def validate(self, samples: list[Sample]) -> ValidationReport:
        self.score_reference()
        answers = Answers.of(samples)
        report = self._score(answers.examples)
        policy = answers.log_probs(report.example_losses, self._losses(answers.mismatched))
        return replace(report, preference=Scores(policy, self._of("test", samples), answers.lengths))

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY]["reference"] = self._reference

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[CHECKPOINT_KEY].get("reference", {})
        self._reference = {name: table.clone() for name, table in saved.items()}  # A view would keep the file open.

    def _score_split(self, split: Split, bar: tqdm) -> Tensor:
        table = torch.zeros(len(split), 3, dtype=torch.float64)
        for rows in epoch_steps(len(split), self._run.batch.val_batch_size):
            answers = Answers.of([split[row] for row in rows])
            table[rows] = answers.log_probs(self._losses(answers.examples), self._losses(answers.mismatched))
            bar.update(len(rows))
        return table

    def _of(self, split: str, samples: list[Sample]) -> Tensor:
        if not self._options.needs_reference:
            return torch.zeros(len(samples), 3, dtype=torch.float64)
        return self._reference[split][[sample.row for sample in samples]]

    def _losses(self, examples: list[Example]) -> Tensor:
        """Return each example's summed cross-entropy under the current model, with dropout off."""
        if not examples:
            return torch.zeros(0)
        model = self._run.start.model
        was_training = model.training
        model.eval()
        losses = self._score(examples).example_losses
        model.train(was_training)
        return losses


def preference_metrics(stage: str, batches: Sequence[Scores], options: PreferenceOptions) -> dict[str, float]:
    """Return the metrics of all the batches together, with `stage` before each name. A tie counts as half right."""
    scores = Scores(*map(torch.cat, zip(*batches, strict=True)))
    loss, margins = preference_loss(scores, options)
    metrics = {"loss": loss, "margin": margins.mean(), "accuracy": (margins.sign().mean() + 1) / 2}
    for column, name in enumerate(("chosen_loss", "rejected_loss")):
        if tokens := scores.lengths[:, column].sum():  # A step of KTO may have only one kind.
            metrics[name] = -scores.policy[:, column].sum() / tokens
    return {f"{stage}/{name}": value.item() for name, value in metrics.items()}


def check_preference_run(run: Run) -> None:
    """Refuse saved data that was made for another objective."""
    options, saved = run.config.model, run.data.preference_rows if isinstance(run.data, PreparedData) else None
    if saved != options.preference_rows:
        made_for = objectives_for(saved)
        raise UserError(
            f"model.objective is {options.objective}, but the data in {run.data_options.data_path} is for {made_for}. "
            "Change the objective, or build the data for it: set data.source and a new data.data_path, without "
            "data.preference_rows or data.skip_datapath_setup."
        )
    if options.needs_reference and not (run.trains or run.resumed):
        log.warning(
            f"Without a ckpt_path the model is its own reference, so {options.objective}'s margins are all 0. "
            "To measure a run, name its checkpoint in ckpt_path."
        )
