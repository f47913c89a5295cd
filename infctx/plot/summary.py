"""What the runs are called, and a few lines on each that say what was joined."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from infctx.plot.finding import LOG_FOLDERS
from infctx.plot.joining import Run
from infctx.plot.logs import CSV_FILE, GRADIENT_NORM, LOSS, VALIDATION_LOSS

_RECENT_STEPS = 20


def names_of(runs: Sequence[Run]) -> list[str]:
    """The end of each run's path, as much of it as tells them apart."""
    sharing = Counter((run.latest.home, run.latest.settings.title) for run in runs)
    paths = []
    for latest in (run.latest for run in runs):
        folders = [part for part in latest.home.parts if part not in LOG_FOLDERS]
        title = latest.settings.title
        folders += [title] * bool(title and not Path(*folders).as_posix().endswith(f"/{title}"))
        is_renamed = latest.file.suffix == ".csv" and latest.file.name != CSV_FILE
        paths.append((folders, [latest.name] if sharing[latest.home, title] > 1 or is_renamed else []))
    for depth in range(1, max(len(folders) for folders, _ in paths) + 1):
        names = [Path(*folders[-depth:], *own).as_posix() for folders, own in paths]
        if len(set(names)) == len(names):
            return names
    return [str(run.latest.file) for run in runs]


def describe(run: Run, name: str) -> list[str]:
    loss, validation, norm = (run.curves[metric] for metric in (LOSS, VALIDATION_LOSS, GRADIENT_NORM))
    first, last = loss.steps[[0, -1]]
    facts = [f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"]
    recent = loss.values[-min(_RECENT_STEPS, 1 + len(loss) // 10) :]
    if len(recent := recent[np.isfinite(recent)]):
        when = f"over the last {len(recent)} logged steps" if len(recent) > 1 else "at the end"
        facts.append(f"loss {recent.mean():.4g} {when}")
    if len(validation := validation[np.isfinite(validation.values)]):
        best = validation.values.argmin()
        facts.append(f"best validation loss {validation.values[best]:.4f} after step {validation.steps[best]:,}")
    lines = [f"{name}: {', '.join(facts)}."]
    for before, after in zip(run.stretches, run.stretches[1:], strict=False):
        dropped = f", in place of its steps up to {before.last_step:,}" * (before.last_step >= after.first_step)
        has_gap = before.last_step + after.log_interval < after.first_step
        gap = f" The log before it ends at step {before.last_step:,}." * has_gap
        lines.append(f"  {after.name} continues {before.name} from step {after.first_step:,}{dropped}.{gap}")
    if run.stretches[0].is_resumed:
        lines.append(
            "  It was resumed, but not from a run with logs beside its own. --join puts logs together by hand."
        )
    faults = np.union1d(*(curve.steps[~np.isfinite(curve.values)] for curve in (loss, norm)))
    if len(faults):
        lines.append(f"  {len(faults):,} step(s) had a NaN or infinite loss or gradient, first step {faults[0]:,}.")
    return lines
