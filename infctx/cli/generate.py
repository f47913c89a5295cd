"""`infctx generate`: its arguments, and chatting at a terminal or through a pipe."""

import argparse
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING

from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.config.precision import LIGHTNING_NAMES
from infctx.console import encodable, exiting_on_broken_pipe, printable
from infctx.errors import UserError

if TYPE_CHECKING:
    from infctx.generate.chat import Conversation

log = logging.getLogger(__name__)

_NEW = "/new"


def generate(arguments: list[str]) -> None:
    args = _parse(arguments)

    from infctx.generate import continuation
    from infctx.generate.api import REPLY_TOKENS, TEXT_TOKENS, TextModel
    from infctx.generate.chat import Conversation
    from infctx.weights.load import ModelFiles

    files = ModelFiles(args.model, args.base, state=args.state)
    model = TextModel(files, tokenizer=args.tokenizer, config=args.config, device=args.device, precision=args.precision)
    template = model.template(has_system=bool(args.system)) if args.chat else None
    generator, max_tokens = model.generator(args.temperature, args.top_p, args.seed), args.max_tokens
    if max_tokens is None:
        max_tokens = REPLY_TOKENS if args.chat else TEXT_TOKENS
    with model.explaining_lack_of_memory():
        if template is None:
            pieces = continuation(generator, args.prompt, max_tokens, stop_at_end=not args.ignore_end)
            _show(chain([args.prompt], pieces))
        elif args.prompt is None:
            _chat(Conversation(generator, template, args.system), max_tokens, template.has_turns)
        else:
            _show_reply(Conversation(generator, template, args.system), args.prompt, max_tokens)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = ShortErrors(prog="infctx generate", description="Continue a text or chat, printing as it is written.")
    parser.add_argument("model", help="a model or a checkpoint")
    parser.add_argument("--prompt", help="the text to continue; with --chat, the one message to answer")
    parser.add_argument(
        "--chat",
        action="store_true",
        help="answer in the template that training used; without --prompt, each line of input is a message",
    )
    parser.add_argument("--system", help="with --chat, the system prompt")
    parser.add_argument(
        "-c",
        "--config",
        action="append",
        default=[],
        help="take the template and the tokenizer from this training config, not from the model's record",
    )
    parser.add_argument(
        "--max_tokens",
        "--max-tokens",
        type=number(int, 0),
        help="the most tokens to generate (200, or 1000 for each reply in a chat)",
    )
    parser.add_argument(
        "--temperature", type=number(float, 0), default=1.0, help="0 always picks the most likely token (1)"
    )
    parser.add_argument(
        "--top_p",
        "--top-p",
        type=number(float, 0, 1),
        default=0.7,
        help="sample from the most likely tokens that together have this probability (0.7)",
    )
    parser.add_argument("--seed", type=SEED, help="makes the output repeatable")
    parser.add_argument(
        "--tokenizer",
        help="neox, world, bytes, an RWKV vocabulary file, or a Hugging Face name or path; by default training's, or"
        " else the vocabulary's size decides",
    )
    add_mismatch_flag(parser, "tokenizer, base_model")
    parser.add_argument("--state", help="a file from `export --format state` to start from")
    parser.add_argument("--base", help="the model that a LoRA or state-tuning run started from, if it has moved")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument(
        "--precision",
        choices=LIGHTNING_NAMES,
        help="by default bf16 on a GPU, 16 on one without bf16, and 32 on a CPU; 16 bits take half the memory",
    )
    parser.add_argument("--ignore_end", "--ignore-end", action="store_true", help="continue past the end of a document")
    args = parser.parse_args(arguments)

    if args.prompt is None and not args.chat:
        raise UserError("Give the text to continue as --prompt, or add --chat for a conversation.")
    if args.system is not None and not args.chat:
        raise UserError("--system is a part of a chat's template. Add --chat, or put that text in --prompt.")
    if args.chat and args.ignore_end:
        raise UserError("--ignore_end does not go with --chat, where each reply must end. Remove one.")
    if args.chat and args.prompt is not None and not args.prompt.strip():
        raise UserError("--prompt is empty. Give a message to answer, or leave the flag out for a conversation.")
    for flag in ("prompt", "system"):
        _checked(getattr(args, flag) or "", f"--{flag}")
    return args


@exiting_on_broken_pipe()
def _show(pieces: Iterable[str]) -> None:
    """Print the text as it arrives. Control characters are escaped at a terminal, but not in a pipe."""
    is_terminal = sys.stdout.isatty()
    for piece in pieces:
        print(encodable(printable(piece) if is_terminal else piece), end="", flush=True)
    print()


def _show_reply(conversation: "Conversation", message: str, max_tokens: int) -> None:
    _show(conversation.reply(message, max_tokens))
    if conversation.was_cut:
        log.warning(f"The reply was cut off at --max_tokens, which is {max_tokens:,}.")


def _chat(conversation: "Conversation", max_tokens: int, has_turns: bool) -> None:
    if not has_turns:
        log.warning("The model was trained on single questions, so each message is answered without those before it.")
    if not sys.stdin.isatty():
        for message in _piped_messages():
            _show_reply(conversation, message, max_tokens)
        return
    with suppress(ImportError):  # If available, this module lets `input` edit and recall lines.
        import_module("readline")
    log.info(
        f"A \\ at the end of a line continues it, {_NEW} starts a new chat, Ctrl-C stops a reply and Ctrl-D quits."
    )
    for message in _typed_messages():
        if message.strip() == _NEW:
            conversation.forget()
            continue
        try:
            _show_reply(conversation, _checked(message, "The message"), max_tokens)
        except KeyboardInterrupt:
            print()
            log.info("Stopped. The model will not remember this exchange.")
        except UserError as error:  # One bad message is no reason to lose the conversation.
            log.warning(str(error))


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
