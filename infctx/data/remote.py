"""A data set on S3, or any other fsspec store. Runs read a local mirror of it, since they map their data.

Such stores cannot rename a folder. So a new data set is first uploaded whole beside the old one, and then copied over
it. Whoever finds a complete upload finishes that copy, so an interruption at any point leaves the old or the new.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infctx.cache import cache_folder
from infctx.data.folder import holding, is_remote
from infctx.data.manifest import MANIFEST_FILE, read_manifest
from infctx.data.prepare import PreparedData
from infctx.errors import UserError

__all__ = ["holds_foreign_dataset", "is_remote", "through_mirror"]

log = logging.getLogger(__name__)

_UPLOAD = ".infctx-upload"
_INDEX_FILE = "dataset_dict.json"


def holds_foreign_dataset(url: str, storage_options: dict[str, Any] | None) -> bool:
    """Whether another program saved a data set there. Such a one is used as it is."""
    with _short_errors(url, storage_options):
        files = _Store(url, storage_options).files()
    return _INDEX_FILE in files and MANIFEST_FILE not in files


def through_mirror(
    url: str, storage_options: dict[str, Any] | None, cache_dir: str | None, work: Callable[[Path], PreparedData]
) -> PreparedData:
    """Brings the mirror of `url` up to date, lets `work` open or rebuild it, and uploads it if that changed it."""
    home = (Path(cache_dir).expanduser() if cache_dir else cache_folder()) / "mirrors"
    home.mkdir(parents=True, exist_ok=True)
    mirror = home / hashlib.sha256(url.encode()).hexdigest()[:16]
    stamp = mirror.with_suffix(".json")
    with holding(mirror.with_suffix(".lock"), url):
        with _short_errors(url, storage_options):
            store = _Store(url, storage_options)
            store.finish_upload()
            files = store.files()
            if files and _INDEX_FILE not in files:
                raise UserError(
                    f"data.data_path ({url}) holds {min(files)!r}, which is no data set. Name a new folder."
                )
            if not stamp.exists() or json.loads(stamp.read_bytes()) != [files, _fingerprint(mirror)]:
                log.info(f"Mirroring {url} in {mirror}.")
                stamp.unlink(missing_ok=True)
                store.download(files, mirror)
        before = _fingerprint(mirror)
        try:
            data = work(mirror.resolve())
        except UserError as error:  # What is wrong with the mirror has to be mended in the store.
            raise UserError(str(error).replace(str(mirror.resolve()), url)) from None
        with _short_errors(url, storage_options):
            if _fingerprint(mirror) != before:
                log.info(f"Uploading to {url}.")
                store.upload(mirror)
                files = store.files()
        stamp.write_text(json.dumps([files, _fingerprint(mirror)]))
    return data


def _fingerprint(mirror: Path) -> str | None:
    return manifest.fingerprint if (manifest := read_manifest(mirror)) else None


class _Store:
    def __init__(self, url: str, storage_options: dict[str, Any] | None) -> None:
        from fsspec.core import url_to_fs

        self._system, root = url_to_fs(url, **{"skip_instance_cache": True, **(storage_options or {})})
        self._root = root.rstrip("/")
        self._upload = f"{self._root}/{_UPLOAD}"

    def files(self) -> dict[str, str]:
        """Each file's name, and what changes when it does."""
        return {name: mark for name, mark in self._listing(self._root).items() if not name.startswith(_UPLOAD)}

    def download(self, files: dict[str, str], mirror: Path) -> None:
        shutil.rmtree(mirror, ignore_errors=True)
        for name in files:
            target = mirror / name
            if mirror.resolve() not in target.resolve().parents:
                raise UserError(f"The data set holds a file named {name!r}, which lies outside its folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._system.get_file(f"{self._root}/{name}", str(target))

    def upload(self, mirror: Path) -> None:
        self._remove(self._upload, self._listing(self._upload))
        names = [path.relative_to(mirror).as_posix() for path in mirror.rglob("*") if path.is_file()]
        for name in _manifest_last(names):
            self._system.put_file(str(mirror / name), f"{self._upload}/{name}")
        self.finish_upload()

    def finish_upload(self) -> None:
        uploaded = self._listing(self._upload)
        if MANIFEST_FILE in uploaded:
            for name in _manifest_last(list(uploaded)):
                self._system.cp_file(f"{self._upload}/{name}", f"{self._root}/{name}")
            self._remove(self._upload, reversed(_manifest_last(list(uploaded))))

    def _remove(self, folder: str, names: Any) -> None:
        for name in names:
            self._system.rm_file(f"{folder}/{name}")

    def _listing(self, folder: str) -> dict[str, str]:
        self._system.invalidate_cache()
        found = self._system.find(folder, detail=True)
        return {
            path.removeprefix(
                f"{folder}/"
            ): f"{info['size']} {info.get('ETag') or info.get('mtime') or info.get('created')}"
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        }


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
