"""Read what earlier checkpoint formats hold in another form.

Format 1 kept the rankings in the state of Lightning's `ModelCheckpoint` callbacks. Its base fingerprint covers only
a sample of the values, which `Fingerprint.matches` knows, and the record's newer fields take their defaults.
"""

import re
from pathlib import PurePath
from typing import Any

from infctx.training.checkpoint.series import SeriesState

_STATE_KEY = re.compile(r"ModelCheckpoint\{.*'mode': '(min|max)'")


def rankings_of_format_1(checkpoint: dict[str, Any]) -> list[SeriesState]:
    states = []
    for key, state in checkpoint.get("callbacks", {}).items():
        if match := _STATE_KEY.match(key):
            scores = state["best_k_models"]
            if not scores and state["best_model_path"]:  # Without a monitor, only the latest was recorded.
                scores = {state["best_model_path"]: checkpoint["global_step"]}
            kept = {PurePath(path).name: float(score) for path, score in scores.items()}
            states.append(SeriesState(key=key, monitor=state["monitor"], mode=match[1], kept=kept))
    return states
