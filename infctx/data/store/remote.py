"""A dataset on S3, or any other fsspec store. Runs read a local mirror of it, since they map their data.

Such stores cannot rename a directory. So a new dataset is first uploaded whole beside the old one, and then copied over
it. Whoever finds a complete upload finishes that copy, so an interruption at any point leaves the old or the new.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from infctx import network
from infctx.config.data import DataOptions
from infctx.data.store.dataset import INDEX_FILE
from infctx.data.store.directory import MANIFEST_FILE, WAITING, read_manifest
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError
from infctx.files import cache_directory, locked

log = logging.getLogger(__name__)

_UPLOAD = ".infctx-upload"
_NOT_A_CHAIN = "\uf03a\uf03a"  # Stands in for the "::" in a name, at which fsspec would split the URL.

_Files = dict[str, str]
"""For each file's name, a mark that changes with its content."""


class Mirror:
    """This machine's copy of the dataset at a remote `data_path`."""

    def __init__(self, options: DataOptions) -> None:
        self._options, self._url = options, str(options.data_path)
        home = Path(options.cache_dir).expanduser() if options.cache_dir else cache_directory()
        self._directory = home / "mirrors" / hashlib.sha256(self._url.encode()).hexdigest()[:16]
        self._record = self._directory.with_suffix(".json")

    def is_foreign(self) -> bool:
        """Return whether the store holds a dataset that another program saved."""
        with self._short_errors():
            files = self._files_if_offline() or network.retrying(self._url, _Store(self._options).files, True)
        return INDEX_FILE in files and MANIFEST_FILE not in files

    def use(self, work: Callable[[Path], PreparedData], read_only: bool) -> PreparedData:
        """Update the mirror, let `work` open or rebuild it, and upload it if it was rebuilt."""
        self._directory.parent.mkdir(parents=True, exist_ok=True)
        with locked(self._directory.with_suffix(".lock"), WAITING.format(self._url)):
            with self._short_errors():
                store = _Store(self._options)
                files = self._files_if_offline() or self._update(store, read_only)
            before, directory = self._fingerprint(), self._directory.resolve()
            try:
                data = work(directory)
            except UserError as error:  # What is wrong with the mirror has to be fixed in the store.
                raise UserError(str(error).replace(str(directory), self._url)) from None
            with self._short_errors():
                if self._fingerprint() != before:
                    log.info(f"Uploading to {self._url}.")
                    files = store.upload(self._directory)
            self._record.write_text(json.dumps([files, self._fingerprint()]))
        return data

    def _update(self, store: "_Store", read_only: bool) -> _Files:
        url = self._url
        network.retrying(url, store.read_from_upload if read_only else store.finish_upload, is_first_request=True)
        files = network.retrying(url, store.files)
        if files and INDEX_FILE not in files:
            raise UserError(f"data.data_path ({url}) holds {min(files)!r}, which is no dataset. Name a new directory.")
        if self._mirrored_files() != files:
            log.info(f"Mirroring {url} in {self._directory}.")
            self._record.unlink(missing_ok=True)
            store.download(files, self._directory)
        return files

    def _mirrored_files(self) -> _Files | None:
        """Return the store's files as of the last sync, or None if the mirror is no complete copy of them."""
        try:
            files, fingerprint = json.loads(self._record.read_bytes())
        except (OSError, ValueError):
            return None
        return files if self._directory.is_dir() and fingerprint == self._fingerprint() else None

    def _files_if_offline(self) -> _Files | None:
        """Return the mirrored files if the store does not answer one quick request."""
        if files := self._mirrored_files():
            try:
                _Store(self._options, is_impatient=True).files()
            except Exception as error:
                if not network.is_transient(error):
                    raise
                log.warning(f"{self._url} cannot be reached, so this machine's mirror of it is used.")
                return files
        return None

    def _fingerprint(self) -> str | None:
        return manifest.fingerprint if (manifest := read_manifest(self._directory)) else None

    @contextmanager
    def _short_errors(self) -> Iterator[None]:
        key = f"data.data_path ({self._url})"
        try:
            yield
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f"{key} needs a package that is missing: {error}. For S3: pip install s3fs") from None
        except Exception as error:  # Each store has its own kinds. Their text and traceback may quote the credentials.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            for secret in _texts(self._options.data_path_storage_options):
                cause = cause.replace(secret, "***")
            remedy = "Check the bucket and data.data_path_storage_options."
            raise UserError(f"{key} cannot be used: {cause}\n{remedy}") from None


class _Store:
    def __init__(self, options: DataOptions, is_impatient: bool = False) -> None:
        """An impatient store gives up after one short attempt, if its client allows that."""
        from fsspec.core import url_to_fs

        self._retrying = partial(network.retrying, str(options.data_path))
        protocol, _, path = str(options.data_path).partition("://")
        settings = {"skip_instance_cache": True, **(options.data_path_storage_options or {})}
        if is_impatient := is_impatient and protocol in ("s3", "s3a"):
            timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), network.PROBE_SECONDS)
            given = settings.get("config_kwargs") or {}
            settings["config_kwargs"] = {**given, **timeouts, "retries": {"total_max_attempts": 1}}
        name = path if "://" in path else path.replace("::", _NOT_A_CHAIN)
        self._system, root = url_to_fs(f"{protocol}://{name}", **settings)
        if is_impatient:
            self._system.retries = 1
        self._root = root.replace(_NOT_A_CHAIN, "::").rstrip("/")
        self._upload = f"{self._root}/{_UPLOAD}"

    def files(self) -> _Files:
        return {name: mark for name, mark in self._listing(self._root).items() if not name.startswith(_UPLOAD)}

    def download(self, files: _Files, mirror: Path) -> None:
        shutil.rmtree(mirror, ignore_errors=True)
        for name in files:
            target = mirror / name
            if mirror.resolve() not in target.resolve().parents:
                raise UserError(f"The dataset holds a file named {name!r}, which lies outside its directory.")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._retrying(partial(self._system.get_file, f"{self._root}/{name}", str(target)))

    def upload(self, mirror: Path) -> _Files:
        self._retrying(lambda: self._remove_from_upload(self._listing(self._upload)))
        names = (path.relative_to(mirror).as_posix() for path in mirror.rglob("*") if path.is_file())
        for name in _manifest_last(names):
            self._retrying(partial(self._system.put_file, str(mirror / name), f"{self._upload}/{name}"))
        self._retrying(self.finish_upload)
        return self._retrying(self.files)

    def finish_upload(self) -> None:
        if MANIFEST_FILE in (names := _manifest_last(self._listing(self._upload))):
            for name in names:
                self._system.cp_file(f"{self._upload}/{name}", f"{self._root}/{name}")
            self._remove_from_upload(reversed(names))

    def read_from_upload(self) -> None:
        """Read a complete upload where it is, since the interrupted copy may have left a mixture of old and new."""
        if MANIFEST_FILE in self._listing(self._upload):
            self._root = self._upload

    def _remove_from_upload(self, names: Iterable[str]) -> None:
        for name in names:
            self._system.rm_file(f"{self._upload}/{name}")

    def _listing(self, directory: str) -> _Files:
        self._system.invalidate_cache()
        return {
            path.removeprefix(f"{directory}/"): _change_mark(info)
            for path, info in self._system.find(directory, detail=True).items()
            if info["type"] == "file" and not path.endswith("/")
        }


def _change_mark(info: dict[str, object]) -> str:
    return f"{info['size']} {info.get('ETag') or info.get('mtime') or info.get('created')}"


def _manifest_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name == MANIFEST_FILE)


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [text for item in value.values() for text in _texts(item)]
    return [value] if isinstance(value, str) and value else []
