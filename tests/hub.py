"""A stand-in for the Hugging Face hub on loopback, for the real clients."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub

from infctx import network

_FILE = re.compile(r"/(?:datasets/)?(?P<repository>.+?)/resolve/(?P<revision>[^/]+)/(?P<path>.*)")
_API = re.compile(r"/api/datasets/(?P<repository>[^/]+/[^/]+)(/(?P<call>\w+)/(?P<revision>[^/]+)/?(?P<path>.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.requests = {}, {}, []
        self.failure = None
        """How every request fails: an HTTP status, or "hang up"."""
        self.waited, self.recovers_after = 0, None
        """In seconds that the client would have slept."""

    def publish(self, repository, files, branch="main"):
        files = {name: text if isinstance(text, bytes) else text.encode() for name, text in files.items()}
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[commit], self.branches[repository, branch] = files, commit
        return commit

    def pause(self, seconds):
        self.waited += seconds
        if self.recovers_after is not None and self.waited >= self.recovers_after:
            self.failure = None
        return False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        hub.requests.append(f"{self.command} {self.path}")
        if hub.failure == "hang up":
            return None
        if hub.failure:
            return self._answer(hub.failure)
        parts = (_API.fullmatch(address.path) or _FILE.fullmatch(address.path)).groupdict()
        repository, revision, path = (unquote(parts[key] or "") for key in ("repository", "revision", "path"))
        commit = hub.branches.get((repository, revision or "main"), revision)
        if repository not in {name for name, _ in hub.branches}:
            return self._answer(404, X_Error_Code="RepoNotFound")
        if commit not in hub.commits:
            return self._answer(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if parts.get("call") == "tree" and (entries := _tree(files, path, "recursive=true" in address.query.lower())):
            return self._answer(200, json.dumps(entries).encode())
        if parts.get("call", "file") in (None, "revision"):
            return self._answer(200, json.dumps({"id": repository, "sha": commit}).encode())
        if path not in files:
            return self._answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._answer(206, files[path][int(span[1]) : int(span[2] or len(files[path])) + 1], **headers)
        return self._answer(200, files[path], **headers)

    do_HEAD = do_GET

    def _answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _tree(files, directory, is_recursive):
    entries = {}
    for name, content in files.items():
        entries[name] = {"type": "file", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        while name := name.rpartition("/")[0]:
            entries[name] = {"type": "directory", "oid": "0"}
    return [
        {"path": name, **entry}
        for name, entry in sorted(entries.items())
        if name.rpartition("/")[0] == directory or (is_recursive and name.startswith(f"{directory}/".lstrip("/")))
    ]


@contextmanager
def serving(directory, monkeypatch):
    """Points the clients at the stand-in and their caches into `directory`. Pauses are counted instead of slept."""
    import datasets

    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    file_url = "/resolve/{revision}/"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": f"{endpoint}/{{repo_id}}{file_url}{{filename}}",
        "HF_HUB_CACHE": str(directory / "hub-cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for name, value in {
        "HF_ENDPOINT": endpoint,
        "HUB_DATASETS_URL": f"{endpoint}/datasets/{{repo_id}}{file_url}{{path}}",
        "HF_DATASETS_CACHE": directory / "datasets-cache",
        "DOWNLOADED_DATASETS_PATH": directory / "datasets-cache" / "downloads",
        "HF_HUB_OFFLINE": False,
        # These two would ask other hosts.
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setattr("infctx.data.sources.repository.cache_directory", lambda: directory / "infctx-cache")
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=hub.pause))
    monkeypatch.setattr(network, "_pause", hub.pause)
    monkeypatch.setattr(network, "monotonic", lambda: hub.waited)
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
