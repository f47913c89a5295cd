"""Terminal output: formatting, logging, and standard streams whose write errors do not abort a command."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import NoReturn, TextIO, cast

# All control characters but the line break and the tab, and the bytes of a file name that is not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wants_color() -> bool:
    return sys.stdout.isatty() and not os.getenv("NO_COLOR")


def printable(text: str) -> str:
    """Escape control characters, so that text from a model, a dataset or a file name cannot control the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str) -> str:
    """Escape whatever the encoding of standard output lacks, where `print` would fail."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def error_text(error: object) -> str:
    """Return the lines that report a user's mistake."""
    return f"Error: {printable(str(error))}\n"


class _GuardedStream:
    """A standard stream that records a failure to write instead of raising it."""

    def __init__(self, stream: TextIO | None, escapes: bool = False, is_fatal: bool = False) -> None:
        if isinstance(stream, _GuardedStream):
            stream = stream.target
        # Python has no stream for a descriptor that was closed at the start.
        self.target: TextIO = stream or open(os.devnull, "w")  # noqa: SIM115
        self._escapes, self._is_fatal = escapes, is_fatal
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self.target, name)

    def write(self, text: str) -> int:
        shown = printable(text) if self._escapes else text
        with self._recording():
            try:
                self.target.write(shown)
            except UnicodeEncodeError as error:
                self.target.write(shown.encode(error.encoding, "backslashreplace").decode(error.encoding))
        return len(text)

    def flush(self) -> None:
        with self._recording():
            self.target.flush()

    def finish(self) -> None:
        """Flush, or else discard the buffer: Python would fail on it once more at exit, with status 120."""
        try:
            self.target.flush()
        except OSError as error:
            self.failure = error
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.target.fileno())
                self.target.flush()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            if self._is_fatal:
                _exit_for_lost_output(error)


def _exit_for_lost_output(error: OSError) -> NoReturn:
    if isinstance(error, BrokenPipeError):  # The reader, such as head, has closed the pipe.
        sys.exit(128 + signal.SIGPIPE)
    sys.stderr.write(error_text(f"The output could not be written: {error.strerror}. Send it somewhere else."))
    sys.exit(2)


@contextmanager
def _standard_output(stream: _GuardedStream, is_result: bool) -> Iterator[None]:
    """Redirect standard output. If it is the command's result, a failed write gives a nonzero exit status."""
    try:
        with redirect_stdout(cast(TextIO, stream)):
            yield
    finally:
        stream.finish()
    if is_result and stream.failure:
        _exit_for_lost_output(stream.failure)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Let a command finish even if its output cannot be written, and escape control characters in standard output."""
    errors = _GuardedStream(sys.stderr)
    try:
        with redirect_stderr(cast(TextIO, errors)), _standard_output(_GuardedStream(sys.stdout, escapes=True), True):
            yield
    finally:
        errors.finish()


@contextmanager
def exiting_on_broken_pipe() -> Iterator[None]:
    """End the process as soon as its output fails. Nothing is escaped, so that colors pass."""
    with _standard_output(_GuardedStream(sys.stdout, is_fatal=True), is_result=True):
        yield


@contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """Keep a run going when its pipe or terminal closes. Nothing is escaped, so that progress bars can redraw."""
    with _standard_output(_GuardedStream(sys.stdout), is_result=False), ExitStack() as restore:
        # Without a terminal, SIGHUP is a request to stop, which torchrun follows with SIGKILL.
        with suppress(OSError, ValueError):  # There is no terminal, or this is not the main thread.
            os.close(os.open("/dev/tty", os.O_RDONLY))
            restore.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN))
        yield


class _LogHandler(logging.Handler):
    """Writes above the progress bar. Only the first rank of each machine writes, unless the message is an error."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        local_rank = next((os.environ[name] for name in _LOCAL_RANK_VARIABLES if name in os.environ), "0")
        if local_rank == "0" or record.levelno >= logging.ERROR:
            prefix = "Note: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


_log_handler = _LogHandler()


@contextmanager
def showing_logs(level: str | None = None) -> Iterator[None]:
    """Show infctx's log messages on standard error from this level up: by default an outer block's, or else info."""
    logger = logging.getLogger("infctx")
    handlers, earlier_level = list(logger.handlers), logger.level
    if level or _log_handler not in handlers:
        logger.setLevel((level or "info").upper())
    logger.addHandler(_log_handler)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(earlier_level)


@contextmanager
def without_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
