"""Answer the prompts of a file, and write each row with its answer as JSON Lines."""

import logging
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from infctx.console import counted
from infctx.data.formats.rendering import json_text
from infctx.data.formats.types import Json
from infctx.data.sources.row import LongText
from infctx.errors import UserError
from infctx.files import writing
from infctx.generate import Sampling
from infctx.generate.api import TextModel, token_limit
from infctx.generate.batch import BATCH_SIZE, Request
from infctx.generate.rows import Prompt

log = logging.getLogger(__name__)


def write_answers(
    model: TextModel,
    prompts: Sequence[Prompt],
    output: Path,
    sampling: Sampling,
    max_tokens: int | None,
    stop_at_end: bool,
    batch_size: int | None,
) -> None:
    """Write each line as soon as those before it are done, so that a run that is stopped keeps its answers."""
    if not prompts:
        raise UserError("--prompts has no rows. Name a file with a prompt in each.")
    if (template := model.known_template) and template.has_turns and not all(prompt.prompter for prompt in prompts):
        log.warning("Plain prompts are continued as text. To have this chat model answer them, add --chat.")
    first = "".join(model.tokenizer.stream(prompts[0].tokens))
    shown = first if len(first) < 400 else f"{first[:200]} [...] {first[-200:]}"
    log.info(f"The first of {counted(len(prompts), 'prompt')}: {shown!r}")
    requests = []
    for index, (_, tokens, prompter) in enumerate(prompts):
        stops, limit = prompter.bounds.stops if prompter else (), token_limit(max_tokens, is_reply=bool(prompter))
        requests.append(Request(tokens, limit, sampling.for_row(index), stops, stop_at_end or bool(prompter)))
    start, answers = time.monotonic(), iter(model.answers(requests, batch_size or BATCH_SIZE))
    # An earlier file stays until there is an answer to replace it with.
    answers, cut, sampled = chain([next(answers)], answers), 0, 0
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        # A lone surrogate in another column becomes its JSON escape.
        with output.open("w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
            for (cells, _, prompter), request, answer in zip(prompts, requests, answers, strict=True):
                added = {
                    "generated": "".join(prompter.reply_in([answer.text + answer.stop])) if prompter else answer.text,
                    "generated_tokens": answer.tokens,
                    "generated_seed": request.sampling.seed,
                    "finish_reason": "length" if answer.was_cut else "stop",
                }
                file.write(json_text(_as_json({**cells, **added}), (", ", ": ")) + "\n")
                cut, sampled = cut + (answer.was_cut and prompter is not None), sampled + answer.tokens
    log.info(f"Generated {counted(sampled, 'token')} in {time.monotonic() - start:,.1f} s.")
    if cut:
        log.warning(f"--max_tokens cut off {cut:,} of the replies. Their finish_reason is length.")


def _as_json(cell: object) -> Json:
    if isinstance(cell, Mapping):
        return {str(name): _as_json(value) for name, value in cell.items()}
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, list | tuple):
        return list(map(_as_json, cell))
    if isinstance(cell, LongText):
        return "".join(cell.pieces())
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
