"""Retry requests through a network outage, and download model and tokenizer files from the Hugging Face hub."""

import errno
import http.client
import io
import logging
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from time import monotonic
from typing import IO, TypeVar

from infctx.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PROBE_SECONDS = 5
"""The timeout for a request when a cached copy can be used instead."""
START_PATIENCE_SECONDS = 120
"""How long a first request is retried. No work is at stake yet, and the machine may have no connection at all."""
PATIENCE_SECONDS = 600
"""How long any later request is retried. Ranks wait longer than this for each other."""
_LONGEST_PAUSE_SECONDS = 15

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, *range(520, 525))
_TRANSIENT_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_TRANSIENT_TYPES = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLEOFError, http.client.IncompleteRead)
# By name, because which HTTP clients are installed depends on the extras and on the hub client's version.
_TRANSIENT_CLIENT_TYPES = {
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx
    *("ConnectionError", "Timeout", "ChunkedEncodingError"),  # requests
    *("HTTPClientError", "IncompleteReadError"),  # botocore, which also has a ConnectionError
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    "XetDownloadError",
}
_PERMANENT_TYPES = {"OfflineModeIsEnabled", "SSLCertVerificationError"}

_COMMIT = re.compile(r"[0-9a-f]{40}")
_stop_requested = threading.Event()
_pause = _stop_requested.wait
"""Sleeps, and returns whether `stop_waiting` was called."""


class Unreachable(UserError):
    """A server did not answer for as long as it was waited for."""


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may help. Libraries wrap each other's errors, so the causes count too."""
    return _transient_cause(error) is not None


def retrying(what: str, request: Callable[[], T], is_first_request: bool = False) -> T:
    """Return the result of `request`, with exponential backoff after a transient error. Messages call it `what`."""
    patience = START_PATIENCE_SECONDS if is_first_request else PATIENCE_SECONDS
    start, pause = None, 1
    while True:
        try:
            return request()
        except Exception as error:
            if (cause := _transient_cause(error)) is None:
                raise
        if start is None:
            start = monotonic()
            log.warning(f"{what} cannot be reached ({cause}). Retrying for {patience / 60:g} minutes.")
        if (waited := monotonic() - start) >= patience or _pause(pause):
            raise Unreachable(  # Without the error's text, which may quote credentials.
                f"{what} could not be reached for {waited:.0f} seconds ({cause}).\n"
                "Check the connection, and run the same command again."
            )
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def stop_waiting() -> None:
    """End every wait for a server, in any thread, so that a run can save and exit. See `interruptible`."""
    _stop_requested.set()


@contextmanager
def interruptible() -> Iterator[None]:
    """Limit the effect of `stop_waiting` to this block."""
    try:
        yield
    finally:
        _stop_requested.clear()


class RetryingFile(io.RawIOBase):
    """A remote file that is opened again at the same byte whenever `retry` repeats a read."""

    def __init__(self, retry: Callable, open_file: Callable[[], IO[bytes]]) -> None:
        self._retry, self._open_file = retry, open_file
        self._file: IO[bytes] | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._retrying(lambda file: file.seek(0, io.SEEK_END))
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._retrying(lambda file: file.read(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _retrying(self, action: Callable[[IO[bytes]], T]) -> T:
        def attempt() -> T:
            file, self._file = self._file or self._open_file(), None  # One that fails is not used again.
            file.seek(self._position)
            result, self._file = action(file), file
            return result

        return self._retry(attempt)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None


def _transient_cause(error: BaseException) -> str | None:
    """Describe the transient cause of `error` in a few words, or return None if it is permanent."""
    chain = [(each, {kind.__name__ for kind in type(each).__mro__}) for each in _with_causes(error)]
    if isinstance(error, UserError) or any(names & _PERMANENT_TYPES for _, names in chain):
        return None
    for each, names in chain:
        if status := _http_status(each):
            return f"HTTP status {status}" if status in _TRANSIENT_STATUSES else None
        is_unroutable = getattr(each, "errno", None) in _TRANSIENT_ERRNOS
        if isinstance(each, _TRANSIENT_TYPES) or names & _TRANSIENT_CLIENT_TYPES or is_unroutable:
            return type(each).__name__
    return None


@dataclass
class HubRepository:
    """Downloads files of one model repository with `hf_hub_download`, all from the same commit.

    Ask for a required file first. If it is cached, the hub gets PROBE_SECONDS to answer, and otherwise the download is
    retried through an outage. `snapshot_download` has no such timeout.
    """

    name: str
    revision: str = "main"
    subfolder: str = ""
    cache_dir: str | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        self._is_online = False if self.local_files_only else None
        self._has_file = False

    def find(self, file_name: str) -> Path | None:
        """Return the cached path of an optional file, or None if the repository lacks it."""
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return self.get(file_name)
        except LocalEntryNotFoundError:
            if self._is_online is not False:  # The client reports a refusal as a cache miss.
                raise
            log.warning(f"Whether {self.name} has a {file_name} is unknown without the hub. Going on without it.")
        except EntryNotFoundError:
            pass
        return None

    def get(self, file_name: str) -> Path:
        """Return the cached path of a file. Raise the hub client's EntryNotFoundError if there is no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        path = PurePosixPath(self.subfolder, file_name)
        # A path, None if the cache knows nothing, or a marker if it knows that the file does not exist.
        cached = try_to_load_from_cache(self.name, str(path), self.cache_dir, self.revision)
        is_settled = cached is not None and bool(_COMMIT.fullmatch(self.revision))
        if self._is_online is None and not is_settled and (isinstance(cached, str) or self._has_file):
            self._is_online = self._answers(path)
        is_local = is_settled or self._is_online is False
        if is_local and cached is not None and not isinstance(cached, str):
            raise EntryNotFoundError(f"{self.name} has no file {path}.")
        arguments = {"revision": self.revision, "cache_dir": self.cache_dir, "local_files_only": is_local}
        download = partial(hf_hub_download, self.name, str(path), **arguments)
        file = Path(retrying(f"{self.name} on the Hugging Face hub", download, not self._is_online))
        if not is_local:
            self._is_online = True
        self._has_file = True
        # The snapshot directory is named after the commit.
        self.revision = file.parents[len(path.parts) - 1].name
        return file

    def _answers(self, path: PurePosixPath) -> bool:
        """Return whether the hub answers one quick request. `hf_hub_download` would retry for half a minute."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import EntryNotFoundError

        try:
            url = hf_hub_url(self.name, str(path), revision=self.revision)
            get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        except EntryNotFoundError:
            pass
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            log.info(f"The hub does not serve {self.name} now ({type(error).__name__}), so the cached copy is used.")
            return False
        return True
