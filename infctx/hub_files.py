"""The files of a model or tokenizer on the Hugging Face hub, through the hub client's cache."""

import logging
import re
from functools import partial
from pathlib import Path, PurePosixPath

from infctx import network

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubRepository:
    """All files come from one commit. Downloads wait out an outage; cached files do not wait for the hub.

    Ask for a required file first: whether that is cached decides if the hub is waited for.
    """

    def __init__(
        self,
        name: str,
        revision: str = "main",
        subfolder: str = "",
        cache_dir: str | None = None,
        local_files_only: bool = False,
    ) -> None:
        self._name, self._revision, self._subfolder, self._cache_dir = name, revision, subfolder, cache_dir
        self._is_online = False if local_files_only else None
        self._has_file = False

    def get(self, file_name: str) -> Path:
        """Raises the hub client's EntryNotFoundError if there is no such file, and its other errors as they are."""
        return self._fetch(PurePosixPath(self._subfolder, file_name))

    def find(self, file_name: str) -> Path | None:
        """Like `get`, for a file that the repository need not have."""
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return self._fetch(PurePosixPath(self._subfolder, file_name))
        except LocalEntryNotFoundError:
            if self._is_online is not False:  # The client words a refusal as a miss in its cache.
                raise
            log.warning(f"Whether {self._name} has a {file_name} is unknown without the hub. Going on without it.")
        except EntryNotFoundError:
            pass
        return None

    def _fetch(self, path: PurePosixPath) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        # A path, None if the cache knows nothing, or a marker if it knows that the file does not exist.
        cached = try_to_load_from_cache(self._name, str(path), self._cache_dir, self._revision)
        is_settled = cached is not None and bool(_COMMIT.fullmatch(self._revision))
        if self._is_online is None and not is_settled and (isinstance(cached, str) or self._has_file):
            self._is_online = self._answers(path)
        is_local = is_settled or self._is_online is False
        if is_local and cached is not None and not isinstance(cached, str):
            raise EntryNotFoundError(f"{self._name} has no file {path}.")
        arguments = {"revision": self._revision, "cache_dir": self._cache_dir, "local_files_only": is_local}
        download = partial(hf_hub_download, self._name, str(path), **arguments)
        file = Path(network.retrying(f"{self._name} on the Hugging Face hub", download, not self._is_online))
        if not is_local:
            self._is_online = True
        self._has_file = True
        # The cache's folder is named after the commit.
        self._revision = file.parents[len(path.parts) - 1].name
        return file

    def _answers(self, path: PurePosixPath) -> bool:
        """One quick request. The client's own would retry for half a minute, for each file."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import EntryNotFoundError

        try:
            url = hf_hub_url(self._name, str(path), revision=self._revision)
            get_hf_file_metadata(url, timeout=network.PROBE_SECONDS)
        except EntryNotFoundError:
            pass
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            log.info(f"The hub does not serve {self._name} now ({type(error).__name__}), so the cached copy is used.")
            return False
        return True
