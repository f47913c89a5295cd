"""`infctx generate` at a terminal or in a pipe: messages in, text out."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module

from infctx.console import encodable, exiting_on_broken_pipe, printable
from infctx.errors import UserError
from infctx.generate.chat import Conversation

log = logging.getLogger(__name__)

_NEW = "/new"


@exiting_on_broken_pipe()
def show(pieces: Iterable[str]) -> None:
    """A pipe gets control characters as they are."""
    is_terminal = sys.stdout.isatty()
    for piece in pieces:
        print(encodable(printable(piece) if is_terminal else piece), end="", flush=True)
    print()


def show_reply(conversation: Conversation, message: str, max_tokens: int) -> None:
    show(conversation.reply(message, max_tokens))
    if conversation.was_cut:
        log.warning(f"The reply was cut off at --max_tokens, which is {max_tokens:,}.")


def talk(conversation: Conversation, max_tokens: int, has_turns: bool) -> None:
    if not has_turns:
        log.warning("The model was trained on single questions, so each message is answered without those before it.")
    if not sys.stdin.isatty():
        for message in _piped_messages():
            show_reply(conversation, message, max_tokens)
        return
    with suppress(ImportError):  # Where there is this module, it lets `input` edit and recall lines.
        import_module("readline")
    log.info(f"A \\ at the end of a line continues it, {_NEW} starts afresh, Ctrl-C stops a reply and Ctrl-D quits.")
    for message in _typed_messages():
        if message.strip() == _NEW:
            conversation.forget()
            continue
        try:
            show_reply(conversation, _checked(message, "The message"), max_tokens)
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
    for number, line in enumerate(sys.stdin.buffer, start=1):
        message = line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        if message.strip():
            yield _checked(message, f"Line {number} of the input")


def _checked(message: str, what: str) -> str:
    try:
        message.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{what} is not text in UTF-8. Convert it, with iconv for example.") from error
    return message
