"""An RWKV model as lm-evaluation-harness's `LM`. Every text starts with token 0, and none is ever truncated."""

import logging
from array import array
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Unpack

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from infctx.config.load import Config
from infctx.data.formats.template import Template
from infctx.data.formats.types import Role, Turn
from infctx.errors import UserError
from infctx.evaluate.measurement import Hardware, Setup
from infctx.evaluate.options import require_positive
from infctx.evaluate.scorer import Scorer, continuation_example
from infctx.generate import Sampling, check_prompt
from infctx.generate.api import TextModel
from infctx.generate.batch import BATCH_SIZE, Request, answer_all
from infctx.generate.chat import within_bounds
from infctx.weights.load import ModelFiles, explaining_lack_of_memory

log = logging.getLogger(__name__)

_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}


class _Chat(NamedTuple):
    turns: list[Turn]
    prefill: str
    """The start of the reply, if the task gives one."""


class HarnessModel(LM):
    """Pass it as the `model` of `lm_eval.simple_evaluate`. The arguments are those of `api.tasks`."""

    def __init__(
        self,
        model: str | Path | ModelFiles,
        *,
        tokenizer: str | None = None,
        config: Config | None = None,
        batch_size: int | None = None,
        **hardware: Unpack[Hardware],
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        config = config or Config()
        self.setup, self._batch_size = Setup(model, config, **hardware), batch_size or BATCH_SIZE
        # The harness takes an attribute named `tokenizer` for one of Hugging Face's.
        self.text_tokenizer = self.setup.load_tokenizer(tokenizer)
        self._tokenizer_name = tokenizer or config.data.tokenizer
        # --tokenizer arrives in a config, which then says nothing about the template.
        has_data_keys = any(name.startswith("data.") for name in config.stated - {"data.tokenizer"})
        self._config = config if config.datapack or has_data_keys else ()
        # The harness hands a chat back as text, but training may tokenize its parts separately.
        self._chats: dict[str, _Chat] = {}

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [self._encode_pair(*request.args) for request in requests]
        return self._score(pairs, self.setup.metadata.vocab_size)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        pairs = [self._encode_pair("", request.args[0]) for request in requests]
        return [log_probability for log_probability, _ in self._score(pairs, predict_among=0)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        self.require_one_device()
        contexts = [request.args[0] for request in requests]
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        if ignored := {key for own in options for key in own} - _GENERATION_KEYS:
            log.warning(f"These generation_kwargs of the tasks are not applied: {', '.join(sorted(ignored))}.")
        batch = []
        for index, (context, own) in enumerate(zip(contexts, options, strict=True)):
            start, text = self._split(context)
            prompt = self._checked(start + self.text_tokenizer.encode(text))
            sampling = Sampling(own.get("temperature", 0.0), own.get("top_p", 1.0), seed=0).for_row(index)
            stops = [*own["until"], *(self.template.bounds().stops if context in self._chats else ())]
            batch.append(Request(prompt, own["max_gen_toks"], sampling, stops))
        scorer, setup = self._scorer, self.setup
        problem = f"A --batch_size of {self._batch_size} does not fit"
        with explaining_lack_of_memory(problem, setup.precision, setup.device):
            answers = answer_all(scorer.model, self.text_tokenizer, batch, self._batch_size, scorer.autocast)
            return [self._reply(context, answer.text) for context, answer in zip(contexts, answers, strict=True)]

    def require_one_device(self) -> None:
        if self.setup.workers:
            raise UserError("Tasks that generate text run on one device. Remove --devices, or run them separately.")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        turns = [Turn.of(_ROLES[message["role"]], message["content"]) for message in chat_history]
        prefill = "" if add_generation_prompt else self.template.bounds().opening + turns.pop().text
        if turns[0].role == "system" and not self.template.takes_system:
            turns[:2] = [Turn.of("user", f"{turns[0].text}\n\n{turns[1].text}")]
        if not self.template.has_turns and sum(turn.role == "user" for turn in turns) > 1:
            raise UserError(f"The {self.template.format} template has no turns. Pass fewshot_as_multiturn=False.")
        text = self.template.prompt_text(turns) + prefill
        self._chats[text] = _Chat(turns, prefill)
        return text

    @property
    def tokenizer_name(self) -> str:
        return self.text_tokenizer.name

    @cached_property
    def template(self) -> Template:
        """The chat template, chosen as `generate` chooses it."""
        return TextModel(self.setup.files, tokenizer=self._tokenizer_name, config=self._config).template()

    @cached_property
    def _scorer(self) -> Scorer:
        return self.setup.load_scorer("Running the tasks")

    def _score(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], predict_among: int
    ) -> list[tuple[float, bool]]:
        examples = (continuation_example(number, [context], target) for number, (context, target) in enumerate(pairs))
        total = sum(len(context) + len(target) - 1 for context, target in pairs if target)
        losses, greedy = self._scorer.totals(filter(None, examples), len(pairs), total, predict_among)
        return list(zip((-losses).tolist(), greedy.tolist(), strict=True))

    def _split(self, context: str) -> tuple[list[int], str]:
        """Return the first tokens of a context, with those of a chat's turns, and the text that follows them."""
        start = [self.text_tokenizer.end_token]
        if chat := self._chats.get(context):
            return start + self.template.prompt_tokens(chat.turns, self.text_tokenizer), chat.prefill
        return start, context

    def _encode_pair(self, context: str, continuation: str) -> tuple[Sequence[int], Sequence[int]]:
        start, text = self._split(context)
        if context in self._chats and not text:
            opening = self.template.bounds().opening
            continuation = opening + continuation.removeprefix(opening)
        # As in the harness's own models, white space at the context's end belongs to the next word.
        before, whole = self.text_tokenizer.encode_batch([text.rstrip(), text + continuation])
        if whole[: len(before)] == before:
            target = whole[len(before) :]
        else:  # A token spans the boundary, and cutting by length would drop some of the text.
            target = self.text_tokenizer.encode(text[len(text.rstrip()) :] + continuation)
        return self._checked(start + before), self._checked(target)

    def _checked(self, tokens: list[int]) -> Sequence[int]:
        """Return the tokens in a compact form, since all prompts of all tasks are kept at once."""
        check_prompt(tokens, self.text_tokenizer, self.setup.metadata.vocab_size)
        return array("i", tokens)

    def _reply(self, context: str, text: str) -> str:
        """Remove what a chat's template puts around a reply."""
        if not (chat := self._chats.get(context)):
            return text
        bounds = self.template.bounds()
        return "".join(within_bounds([text], bounds._replace(opening="") if chat.prefill else bounds))
