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
from typing import Any

from infctx import network
from infctx.data.store.dataset import INDEX_FILE
from infctx.data.store.directory import WAITING
from infctx.data.store.manifest import MANIFEST_FILE, read_manifest
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError
from infctx.files import cache_directory, locked

log = logging.getLogger(__name__)

_UPLOAD = ".infctx-upload"
_NOT_A_CHAIN = "\uf03a\uf03a"  # Stands in for the "::" in a name, at which fsspec would split the URL.


def holds_foreign_dataset(url: str, storage_options: dict[str, Any] | None, cache_dir: str | None) -> bool:
    """Return whether another program saved a dataset at `url`."""
    with _short_errors(url, storage_options):
        files = _files_if_offline(url, storage_options, _mirror(url, cache_dir))
        if files is None:
            files = network.retrying(url, _Store(url, storage_options).files, is_first_request=True)
    return INDEX_FILE in files and MANIFEST_FILE not in files


def through_mirror(
    url: str,
    storage_options: dict[str, Any] | None,
    cache_dir: str | None,
    work: Callable[[Path], PreparedData],
    read_only: bool = False,
) -> PreparedData:
    """Update the mirror of `url`, let `work` open or rebuild it, and upload it if it was rebuilt."""
    mirror = _mirror(url, cache_dir)
    mirror.parent.mkdir(parents=True, exist_ok=True)
    with locked(mirror.with_suffix(".lock"), WAITING.format(url)):
        with _short_errors(url, storage_options):
            store = _Store(url, storage_options)
            files = _files_if_offline(url, storage_options, mirror)
            if files is None:
                files = _update(store, url, mirror, read_only)
        before = _fingerprint(mirror)
        try:
            data = work(mirror.resolve())
        except UserError as error:  # What is wrong with the mirror has to be fixed in the store.
            raise UserError(str(error).replace(str(mirror.resolve()), url)) from None
        with _short_errors(url, storage_options):
            if _fingerprint(mirror) != before:
                log.info(f"Uploading to {url}.")
                store.upload(mirror)
                files = network.retrying(url, store.files)
        mirror.with_suffix(".json").write_text(json.dumps([files, _fingerprint(mirror)]))
    return data


def _mirror(url: str, cache_dir: str | None) -> Path:
    home = Path(cache_dir).expanduser() if cache_dir else cache_directory()
    return home / "mirrors" / hashlib.sha256(url.encode()).hexdigest()[:16]


def _mirrored_files(mirror: Path) -> dict[str, str] | None:
    """Return the store's files as of the last sync, or None if the mirror is no complete copy of them."""
    try:
        files, fingerprint = json.loads(mirror.with_suffix(".json").read_bytes())
    except (OSError, ValueError):
        return None
    return files if mirror.is_dir() and fingerprint == _fingerprint(mirror) else None


def _files_if_offline(url: str, storage_options: dict[str, Any] | None, mirror: Path) -> dict[str, str] | None:
    """Return the mirrored files if the store does not answer one quick request, and None otherwise."""
    if not (files := _mirrored_files(mirror)):
        return None
    try:
        _Store.impatient(url, storage_options).files()
    except Exception as error:
        if not network.is_transient(error):
            raise
        log.warning(f"{url} cannot be reached, so this machine's mirror of it is used.")
        return files
    return None


def _update(store: "_Store", url: str, mirror: Path, read_only: bool) -> dict[str, str]:
    network.retrying(url, store.read_from_upload if read_only else store.finish_upload, is_first_request=True)
    files = network.retrying(url, store.files)
    if files and INDEX_FILE not in files:
        raise UserError(f"data.data_path ({url}) holds {min(files)!r}, which is no dataset. Name a new directory.")
    if _mirrored_files(mirror) != files:
        log.info(f"Mirroring {url} in {mirror}.")
        mirror.with_suffix(".json").unlink(missing_ok=True)
        store.download(files, mirror)
    return files


def _fingerprint(mirror: Path) -> str | None:
    return manifest.fingerprint if (manifest := read_manifest(mirror)) else None


class _Store:
    def __init__(self, url: str, storage_options: dict[str, Any] | None) -> None:
        from fsspec.core import url_to_fs

        settings = {"skip_instance_cache": True, **(storage_options or {})}
        protocol, _, path = url.partition("://")
        name = path if "://" in path else path.replace("::", _NOT_A_CHAIN)
        self._system, root = url_to_fs(f"{protocol}://{name}", **settings)
        self._retrying = partial(network.retrying, url)
        self._root = root.replace(_NOT_A_CHAIN, "::").rstrip("/")
        self._upload = f"{self._root}/{_UPLOAD}"

    @classmethod
    def impatient(cls, url: str, storage_options: dict[str, Any] | None) -> "_Store":
        """Return a store that gives up after one short attempt, if its client allows that."""
        if not url.startswith(("s3://", "s3a://")):
            return cls(url, storage_options)
        settings = storage_options or {}
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), network.PROBE_SECONDS)
        config = {**(settings.get("config_kwargs") or {}), **timeouts, "retries": {"total_max_attempts": 1}}
        store = cls(url, settings | {"config_kwargs": config})
        store._system.retries = 1
        return store

    def files(self) -> dict[str, str]:
        """Map each file's name to a mark that changes with its content."""
        return {name: mark for name, mark in self._listing(self._root).items() if not name.startswith(_UPLOAD)}

    def download(self, files: dict[str, str], mirror: Path) -> None:
        shutil.rmtree(mirror, ignore_errors=True)
        for name in files:
            target = mirror / name
            if mirror.resolve() not in target.resolve().parents:
                raise UserError(f"The dataset holds a file named {name!r}, which lies outside its directory.")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._retrying(partial(self._system.get_file, f"{self._root}/{name}", str(target)))

    def upload(self, mirror: Path) -> None:
        self._retrying(lambda: self._remove(self._upload, self._listing(self._upload)))
        names = [path.relative_to(mirror).as_posix() for path in mirror.rglob("*") if path.is_file()]
        for name in _manifest_last(names):
            self._retrying(partial(self._system.put_file, str(mirror / name), f"{self._upload}/{name}"))
        self._retrying(self.finish_upload)

    def finish_upload(self) -> None:
        uploaded = self._listing(self._upload)
        if MANIFEST_FILE in uploaded:
            for name in _manifest_last(list(uploaded)):
                self._system.cp_file(f"{self._upload}/{name}", f"{self._root}/{name}")
            self._remove(self._upload, reversed(_manifest_last(list(uploaded))))

    def read_from_upload(self) -> None:
        """Read a complete upload where it is, since the interrupted copy may have left a mixture of old and new."""
        if MANIFEST_FILE in self._listing(self._upload):
            self._root = self._upload

    def _remove(self, directory: str, names: Iterable[str]) -> None:
        for name in names:
            self._system.rm_file(f"{directory}/{name}")

    def _listing(self, directory: str) -> dict[str, str]:
        self._system.invalidate_cache()
        found = self._system.find(directory, detail=True)
        return {
            path.removeprefix(f"{directory}/"): _change_mark(info)
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        }


def _change_mark(info: dict[str, object]) -> str:
    return f"{info['size']} {info.get('ETag') or info.get('mtime') or info.get('created')}"


def _manifest_last(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name == MANIFEST_FILE)


@contextmanager
def _short_errors(url: str, storage_options: dict[str, Any] | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(
            f"data.data_path ({url}) needs a package that is missing: {error}. For S3: pip install s3fs"
        ) from None
    except Exception as error:  # Each store has its own kinds. Their text and traceback may quote the credentials.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        for secret in _texts(storage_options):
            cause = cause.replace(secret, "***")
        raise UserError(
            f"data.data_path ({url}) cannot be used: {cause}\nCheck the bucket and data.data_path_storage_options."
        ) from None


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [text for item in value.values() for text in _texts(item)]
    return [value] if isinstance(value, str) and value else []
