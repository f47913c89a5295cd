"""`infctx generate`: its arguments, and chatting at a terminal or through a pipe."""

import argparse
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, add_model_flags, check_apart, flag_adder, number
from infctx.config.load import Config, load_config
from infctx.config.trainer import LIGHTNING_NAMES
from infctx.console import counted, exiting_on_broken_pipe, printable, without_warnings
from infctx.errors import UserError

if TYPE_CHECKING:
    from infctx.data.formats.types import Role
    from infctx.generate.chat import Conversation

log = logging.getLogger(__name__)

_THINK = {"auto": None, "on": True, "off": False}
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_HELP = """\
/new                Start a new chat.
/think on|off|auto  Start each reply with reasoning, or without, or let the model choose.
/result TEXT        Give the model what its tool call returned.
/help               Show this list.
/exit               Quit, as Ctrl-D does. Ctrl-C only stops a reply.
A \\ at the end of a line continues it. Start a message with // for a slash."""


def generate(arguments: list[str]) -> None:
    args = _parse(arguments)

    from infctx.generate import Penalties, Sampling, continuation
    from infctx.generate.api import TextModel, token_limit
    from infctx.generate.chat import Conversation, Prompter
    from infctx.generate.prompts import PromptReader, tools_in, write_answers
    from infctx.weights.load import ModelFiles

    files = ModelFiles(args.model, args.base, state=args.state)
    model = TextModel(files, tokenizer=args.tokenizer, config=args.config, device=args.device, precision=args.precision)
    penalties = Penalties(args.presence_penalty, args.frequency_penalty, args.penalty_decay)
    sampling = Sampling(args.temperature, args.top_p, args.seed, penalties)
    prompter = Prompter(system=args.system, tools=tools_in(args.tools), think=_THINK[args.think])
    if args.prompts:
        prompts = list(PromptReader(model, _prompt_keys(args), args.chat, prompter).prompts())
        write_answers(model, prompts, args.output, sampling, args.max_tokens, not args.ignore_end, args.batch_size)
        print(f"Wrote {counted(len(prompts), 'answer')} to {args.output}.")
        return
    if args.chat:
        prompter = replace(prompter, template=model.template(has_system=bool(args.system)))
    generator, max_tokens = model.generator(sampling), token_limit(args.max_tokens, is_reply=args.chat)
    with model.explaining_lack_of_memory():
        if not args.chat:
            _show(chain([args.prompt], continuation(generator, args.prompt, max_tokens, not args.ignore_end)))
        elif args.prompt is None:
            _chat(Conversation(generator, prompter), max_tokens)
        else:
            _show_reply(Conversation(generator, prompter), args.prompt, max_tokens)


def _prompt_keys(args: argparse.Namespace) -> dict[str, object]:
    from infctx.evaluate.options import keys_to_read

    with without_warnings():  # The model has read the config already.
        config = load_config([f"--config={path}" for path in args.config], data_only=True)
    is_datapack = config.datapack or config.data.datapack_config_path  # It has no one format, only a template.
    return keys_to_read(Config() if is_datapack else config, args.prompts, "all")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = ShortErrors(prog="infctx generate", description="Continue a text, chat, or answer a file of prompts.")
    add = flag_adder(parser)
    add("model", "a model or a checkpoint")
    add("--prompt", "the text to continue; with --chat, the one message to answer")
    add_model_flags(parser, "a training config, for its template and tokenizer in place of the recorded ones")
    add_mismatch_flag(parser, "tokenizer, base_model")
    add("--precision", "16 bits take half the memory (bf16 or else 16 on a GPU, 32 on a CPU)", choices=LIGHTNING_NAMES)

    add = flag_adder(parser, "chat")
    add("--chat", "answer in training's template; without --prompt, each input line is a message", action="store_true")
    add("--system", "the system prompt")
    add("--tools", "a JSON list of the tools that the model may call", metavar="FILE")
    add("--think", "start each reply with reasoning or without, as RWKV-7 G1 expects", choices=_THINK, default="auto")

    add = flag_adder(parser, "a file of prompts")
    add("--prompts", "answer each row of this file, in any layout that fit reads; needs --output", metavar="FILE")
    add("--output", "the .jsonl file for the rows and answers", metavar="FILE", type=lambda to: Path(to).expanduser())
    add("--force", "replace an existing --output", action="store_true")
    add("--batch_size", "how many prompts to answer at once (64)", type=number(int, 1))

    add, penalty, fraction = flag_adder(parser, "sampling"), number(float, -100, 100), number(float, 0, 1)
    add("--max_tokens", "the most tokens to generate (200, or 1000 for each reply in a chat)", type=number(int, 0))
    add("--temperature", "0 always picks the most likely token (1)", type=number(float, 0), default=1.0)
    add("--top_p", "sample from the most likely tokens, up to this total probability (0.7)", type=fraction, default=0.7)
    add("--presence_penalty", "lower the logit of each token in the answer by this (0)", type=penalty, default=0.0)
    add("--frequency_penalty", "and by this for each time that it was used (0)", type=penalty, default=0.0)
    add("--penalty_decay", "multiply those counts by this after each token (0.996)", type=fraction, default=0.996)
    add("--seed", "makes the output repeatable", type=SEED)
    add("--ignore_end", "continue past the end of a document", action="store_true")
    args = parser.parse_args(arguments)

    if args.prompts:
        _check_files(args)
    elif unused := [flag for flag in ("output", "force", "batch_size") if getattr(args, flag)]:
        raise UserError(f"--{unused[0]} is for a file of prompts. Name one with --prompts, or remove it.")
    elif args.prompt is None and not args.chat:
        raise UserError("Give the text to continue as --prompt, or add --chat for a conversation, or --prompts FILE.")
    for flag in ("system", "tools", "think"):
        if getattr(args, flag) != parser.get_default(flag) and not args.chat:
            raise UserError(f"--{flag} is a part of a chat's template. Add --chat, or put that text in the prompt.")
    if args.chat and args.ignore_end:
        raise UserError("--ignore_end does not go with --chat, where each reply must end. Remove one.")
    if args.chat and args.prompt is not None and not args.prompt.strip():
        raise UserError("--prompt is empty. Give a message to answer, or leave the flag out for a conversation.")
    for flag in ("prompt", "system"):
        _checked(getattr(args, flag) or "", f"--{flag}")
    return args


def _check_files(args: argparse.Namespace) -> None:
    if args.prompt is not None:
        raise UserError("--prompt is one text, and --prompts a file of them. Remove one.")
    if not args.output or args.output.suffix != ".jsonl" or args.output.is_dir():
        raise UserError("--prompts needs a .jsonl file for the answers, as in --output answers.jsonl.")
    check_apart(args.output, "--output", args.prompts)
    if args.output.exists() and not args.force:
        raise UserError(f"{str(args.output)!r} exists. Name a new file, or add --force.")


@exiting_on_broken_pipe()
def _show(pieces: Iterable[str]) -> None:
    """Print the text as it arrives. Control characters are escaped at a terminal, but not in a pipe."""
    is_terminal = sys.stdout.isatty()
    for piece in pieces:
        print(printable(piece) if is_terminal else piece, end="", flush=True)
    print()


def _show_reply(conversation: "Conversation", message: str, max_tokens: int, role: "Role" = "user") -> None:
    _show(conversation.reply(message, max_tokens, role))
    if conversation.was_cut:
        log.warning(f"The reply was cut off at --max_tokens, which is {max_tokens:,}.")


def _chat(conversation: "Conversation", max_tokens: int) -> None:
    if not conversation.prompter.template.has_turns:
        log.warning("The model was trained on single questions, so each message is answered without those before it.")
    if not sys.stdin.isatty():
        for message in _piped_messages():
            _show_reply(conversation, message, max_tokens)
        return
    with suppress(ImportError):  # If available, this module lets `input` edit and recall lines.
        import_module("readline")
    log.info("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D quits.")
    for message in _typed_messages():
        if message.strip() in ("/exit", "/quit", "/bye"):
            return
        try:
            if command := _COMMAND.fullmatch(_checked(message, "The message").strip()):
                _run_command(conversation, command[1], command[2] or "", max_tokens)
            else:
                _show_reply(conversation, message[message.startswith("//") :], max_tokens)
        except KeyboardInterrupt:
            print()
            log.info("Stopped. The model will not remember this exchange.")
        except UserError as error:  # One bad message is no reason to lose the conversation.
            log.warning(str(error))


def _run_command(conversation: "Conversation", name: str, argument: str, max_tokens: int) -> None:
    if name == "new" and not argument:
        conversation.history = []
        log.info("This is a new chat.")
    elif name == "think" and argument in _THINK:
        conversation.prompter = replace(conversation.prompter, think=_THINK[argument])
        log.info(f"Thinking is {argument}.")
    elif name == "result" and argument:
        _show_reply(conversation, argument, max_tokens, "tool")
    else:
        print(_HELP if name in ("help", "?") else f"That is no command, and was not sent.\n{_HELP}")


def _typed_messages() -> Iterator[str]:
    while True:
        try:
            print()
            lines = [input("> ")]
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1][:-1], input("  ")]
        except EOFError:
            print()
            return
        except KeyboardInterrupt:  # It may have been meant for a reply that had just ended.
            print()
            log.info("Ctrl-D quits.")
            continue
        if (message := "\n".join(lines)).strip():
            yield message


def _piped_messages() -> Iterator[str]:
    for line_number, line in enumerate(sys.stdin.buffer, start=1):
        message = line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        if message.strip():
            yield _checked(message, f"Line {line_number} of the input")


def _checked(message: str, what: str) -> str:
    try:
        message.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{what} is not text in UTF-8. Convert it, with iconv for example.") from error
    return message
