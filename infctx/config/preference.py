"""The keys for preference tuning: the objective under `model:`, and the kind of rows that it needs under `data:`."""

from dataclasses import dataclass
from typing import Literal

from infctx.config.schema import refuse
from infctx.errors import UserError

PreferenceRows = Literal["pairs", "labels"]

_DEFAULT_BETAS = {"dpo": 0.1, "orpo": 0.1, "simpo": 2.0, "kto": 0.1}


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions:
    """Preference tuning"""

    objective: Literal["cross_entropy", "dpo", "orpo", "simpo", "kto"] = "cross_entropy"
    """The loss to minimize. cross_entropy teaches the model to write the data. dpo, orpo and simpo teach it to prefer
    each row's chosen answer to its rejected one, and kto learns from single answers with a true or false label. Start
    with dpo, on a model that already follows instructions: see docs/preference-tuning.md."""
    preference_beta: float | None = None
    """For dpo and kto, a higher value keeps the model closer to where it started. For simpo it scales the rewards, and
    for orpo it weights the preference against the chosen answer's cross-entropy. null is 2 for simpo and 0.1 for the
    others."""
    simpo_margin: float = 0.5
    """How far simpo wants the chosen answer's reward above the rejected one's. A higher value separates them further,
    at some cost in fluency. Try 0.3 to 1.5."""
    kto_undesirable_weight: float = 1.0
    """The weight in kto's loss of an answer labeled false, where one labeled true has 1. If one kind is much rarer, set
    it to the number of true rows divided by the number of false ones."""

    @property
    def preference_rows(self) -> PreferenceRows | None:
        """The rows that the objective needs, or None if it is not a preference loss."""
        return None if self.objective == "cross_entropy" else "labels" if self.objective == "kto" else "pairs"

    @property
    def needs_reference(self) -> bool:
        return self.objective in ("dpo", "kto")

    @property
    def beta(self) -> float:
        return self.preference_beta or _DEFAULT_BETAS[self.objective]

    def check_preference(self) -> None:
        if self.preference_beta is not None and self.preference_beta <= 0:
            refuse("model.preference_beta", self.preference_beta, "more than 0, or null")
        if self.kto_undesirable_weight <= 0:
            refuse("model.kto_undesirable_weight", self.kto_undesirable_weight, "more than 0")
        if self.simpo_margin < 0:
            refuse("model.simpo_margin", self.simpo_margin, "0 or more")
        for key, objectives in (
            ("preference_beta", list(_DEFAULT_BETAS)),
            ("simpo_margin", ["simpo"]),
            ("kto_undesirable_weight", ["kto"]),
        ):
            if getattr(self, key) != getattr(PreferenceOptions, key) and self.objective not in objectives:
                raise UserError(
                    f"model.{key} is set, but model.objective is {self.objective}. "
                    f"Set that to {' or '.join(objectives)}, or remove the key."
                )


@dataclass(frozen=True, kw_only=True)
class PreferenceRowOptions:
    """Rows for preference tuning."""

    preference_rows: PreferenceRows | None = None
    """pairs keeps each row's chosen and rejected answer, and labels each answer with its true or false label.
    model.objective sets this for you, so you need it only to prepare or preview data without a model section."""
