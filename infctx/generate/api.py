"""Generation from a model file, with the tokenizer and the chat template that training recorded."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from infctx.config.data import DataOptions
from infctx.config.load import Config
from infctx.config.trainer import read_precision
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import TokenizerMetadata, metadata_of_config, metadata_of_config_files
from infctx.errors import UserError
from infctx.generate import Penalties, Sampling, TextGenerator, continuation
from infctx.generate.batch import Answer, Request, answer_all
from infctx.generate.chat import Conversation, Prompter
from infctx.model.rwkv import RWKV
from infctx.ops.devices import choose_device, usable_precision
from infctx.weights.load import ModelFiles, explaining_lack_of_memory
from infctx.weights.metadata import ModelMetadata, tokenizer_for

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]
"""A chat, as in [{"role": "user", "content": "Hello"}]."""


class TextModel:
    """A model with its tokenizer and template. Its weights are loaded once, when they are first needed.

    The tokenizer is the one named, else that of the training `config`, else the one recorded with the model. The config
    is a `Config` or a list of config files.
    """

    def __init__(
        self,
        model: str | Path | ModelFiles,
        *,
        tokenizer: str | None = None,
        config: Config | Sequence[str] = (),
        device: str = "auto",
        precision: str | int | None = None,
    ) -> None:
        self._files = files = ModelFiles.of(model)
        self._device, wanted = choose_device(device), read_precision(precision) if precision else None
        self._precision = usable_precision(wanted, self._device, token_by_token=True)
        self._metadata = ModelMetadata.read(files.spec().vocab_size, files.state, files.adapter, files.path)
        self._configured, self._config_name = _configured_metadata(config)
        name = tokenizer or self._configured.tokenizer
        is_configured = name and name == self._configured.tokenizer
        self.tokenizer = tokenizer_for(
            self._metadata, name, self._configured.tokenizer_settings if is_configured else None
        )
        self._announced: set[bool] = set()

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 0.7,
        seed: int | None = None,
        stop_at_end: bool = True,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        think: bool | None = None,
    ) -> str:
        """Return the continuation of a text, without the text itself, or the reply to a list of messages.

        `max_tokens` defaults to 200 for a text and 1000 for a reply. A temperature of 0 picks the most likely token.
        `think` starts a reply with reasoning or without, in the way of RWKV-7 G1.
        """
        max_tokens = token_limit(max_tokens, is_reply=not isinstance(prompt, str))
        if not (max_tokens >= 0 and temperature >= 0 and 0 <= top_p <= 1):
            raise UserError(
                f"max_tokens ({max_tokens}) and temperature ({temperature}) must be at least 0, "
                f"and top_p ({top_p}) between 0 and 1."
            )
        sampling = Sampling(temperature, top_p, seed, Penalties(presence_penalty, frequency_penalty))
        if isinstance(prompt, str) and think is not None:
            raise UserError("think applies to a reply. Pass a list of messages, or leave it out.")
        with self.explaining_lack_of_memory():
            if isinstance(prompt, str):
                return "".join(continuation(self.generator(sampling), prompt, max_tokens, stop_at_end))
            system, history, message = _split_messages(prompt)
            prompter = Prompter(self.template(bool(system)), system, think=think)
            conversation = Conversation(self.generator(sampling), prompter, history)
            reply = "".join(conversation.reply(message, max_tokens))
        if conversation.was_cut:
            log.warning(f"The reply was cut off at max_tokens, which is {max_tokens:,}.")
        return reply

    def generator(self, sampling: Sampling) -> TextGenerator:
        """Return a generator for `continuation` or `Conversation`, which yield the text as it is sampled."""
        model, autocast = self._loaded
        return TextGenerator(model, self.tokenizer, sampling.sampler(), autocast=autocast, penalties=sampling.penalties)

    def answers(self, requests: Sequence[Request], batch_size: int) -> Iterator[Answer]:
        model, autocast = self._loaded
        with self.explaining_lack_of_memory(f"the states of {min(batch_size, len(requests))} prompts (--batch_size)"):
            yield from answer_all(model, self.tokenizer, requests, batch_size, autocast)

    def template(self, has_system: bool = False) -> Template:
        """Return the known template, or else RWKV's standard one. The first call says which it is."""
        if has_system not in self._announced:
            self._announce_template(has_system)
            self._announced.add(has_system)
        return self.known_template or Template()

    def explaining_lack_of_memory(self, what: str = "the activations") -> AbstractContextManager[None]:
        return explaining_lack_of_memory(f"Beside the weights, {what} do not fit", self._precision, self._device)

    @cached_property
    def known_template(self) -> Template | None:
        """The config's template, else the recorded one."""
        saved = self._configured.template or self._metadata.recorded.template
        return Template.from_json(saved) if saved else None

    @cached_property
    def _loaded(self) -> tuple[RWKV, torch.dtype | None]:
        return self._files.load_frozen(self._precision, self._device, as_exported=True)

    def _announce_template(self, has_system: bool) -> None:
        origin, template = self._metadata.template_origin, self.known_template
        if self._configured.template:
            origin = self._config_name
        elif self._config_name:
            log.warning(f"Neither the keys nor the data of {self._config_name} define a template.")
        if template is None:
            log.warning(
                "No template is recorded for this model, so RWKV's standard one is used (User: ... Assistant: ...). "
                "If it was trained with another, name that config with -c."
            )
            return
        if has_system and not template.takes_system:
            raise UserError(
                f"The {template.format} template of {origin} has no place for --system. Put it in the message."
            )
        instructions = [Turn.of("system", "SYSTEM")] if has_system else []
        example = template.prompt_text([*instructions, Turn.of("user", "MESSAGE")])
        ending = f" As in its data, {template.turn_ending!r} ends a reply." if template.separator_ends_reply else ""
        log.info(f"Using the {template.format} template of {origin}: {example!r}.{ending}")


def token_limit(max_tokens: int | None, is_reply: bool) -> int:
    default = 1000 if is_reply else 200
    return default if max_tokens is None else max_tokens


def _configured_metadata(config: Config | Sequence[str]) -> tuple[TokenizerMetadata, str]:
    """Return the config's tokenizer and template, and its name for messages. The name is empty if it has no data."""
    if not isinstance(config, Config):
        paths = [str(config)] if isinstance(config, str | Path) else list(map(str, config))
        return metadata_of_config_files(paths) if paths else TokenizerMetadata(), ", ".join(paths)
    if config.datapack:
        raise UserError("To use a datapack's template, name its file as data.datapack_config_path in the config.")
    if config.data == DataOptions():
        return TokenizerMetadata(), ""
    return metadata_of_config(replace(config.data, data_path=config.data.data_path or "no data")), "the config"


def _split_messages(messages: Messages) -> tuple[str | None, list[Turn], str]:
    """Return the system text, the earlier turns, and the user's last message."""
    if not isinstance(messages, Iterable):
        raise UserError(f"The prompt is {messages!r:.80}. Pass a text, or a list of messages.")
    system, turns = None, []
    for index, message in enumerate(messages):
        role, content = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
        if isinstance(content, str) and role == "system" and index == 0:
            system = content
        elif isinstance(content, str) and role in ("user", "assistant"):
            turns.append(Turn.of("user" if role == "user" else "assistant", content))
        else:
            raise UserError(
                f"Message {index + 1} is {message!r:.80}. Each needs a text as its 'content', and 'user' or "
                "'assistant' as its 'role'. The first may also have the role 'system'."
            )
    if not turns or turns[-1].role != "user" or not turns[-1].text.strip():
        raise UserError("There is no message to answer. End the list with one whose role is 'user'.")
    return system, turns[:-1], turns[-1].text
