"""The keys for preference tuning: the objective under `model:`, and the kind of rows that it needs under `data:`."""

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

from infctx.config.schema import NonNegativeFloat, PositiveFloat

PreferenceRows = Literal["pairs", "labels"]

DEFAULT_BETAS = {"dpo": 0.1, "orpo": 0.1, "simpo": 2.0, "kto": 0.1}


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions:
    """Preference tuning"""

    objective: Literal["cross_entropy", "dpo", "orpo", "simpo", "kto"] = "cross_entropy"
    """The loss. cross_entropy teaches the model to write the data; dpo, orpo and simpo, to prefer each row's chosen
    answer to its rejected one. kto learns from single answers labeled true or false. Start with dpo, on a model that
    already follows instructions: see docs/preference-tuning.md."""
    preference_beta: PositiveFloat | None = None
    """For dpo and kto, a higher value keeps the model closer to its start. For simpo it scales the rewards, and for
    orpo it weights the preference against the chosen answer's cross-entropy. null is 0.1, or 2 for simpo."""
    simpo_margin: NonNegativeFloat = 0.5
    """How far simpo wants the chosen answer's reward above the rejected one's. Try 0.3 to 1.5; more costs fluency."""
    kto_undesirable_weight: PositiveFloat = 1.0
    """kto's weight for an answer labeled false; one labeled true has 1. If one kind is much rarer, set it to the number
    of true rows divided by the number of false ones."""

    @property
    def preference_rows(self) -> PreferenceRows | None:
        """The rows that the objective needs, or None if it is not a preference loss."""
        if self.objective == "cross_entropy":
            return None
        return "labels" if self.objective == "kto" else "pairs"

    @property
    def needs_reference(self) -> bool:
        return self.objective in ("dpo", "kto")

    @property
    def beta(self) -> float:
        return self.preference_beta or DEFAULT_BETAS[self.objective]


def objectives_for(rows: PreferenceRows | None) -> str:
    """Name the objectives that train on this kind of rows, for a message: "dpo, orpo or simpo"."""
    names = get_args(get_type_hints(PreferenceOptions)["objective"])
    *others, last = (name for name in names if PreferenceOptions(objective=name).preference_rows == rows)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True, kw_only=True)
class PreferenceRowOptions:
    """Rows for preference tuning."""

    preference_rows: PreferenceRows | None = None
    """pairs keeps each row's chosen and rejected answer, and labels each answer with its true or false label.
    model.objective sets this, so you need it only to prepare or preview data without a model section."""
