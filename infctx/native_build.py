"""Cache what is compiled on first use, and build shared libraries with ninja.

There are no locks, so nothing that a killed build leaves behind can block the next. Each build works in its own
directory and publishes by one rename, under a new name that ends in the file's checksum. A published file is never
rewritten, which matters to other machines that have it mapped from a shared home directory.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import posixpath
import re
import shlex
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from infctx.files import cache_directory

logger = logging.getLogger(__name__)

_WORK_PREFIX = "building-"
_ABANDONED_AFTER_SECONDS = 24 * 3600
_LIBRARY = "library.so"
_KERNELS = "kernels"
_INCLUDE = re.compile(rb'^ *# *include *"([^"]+)"', re.MULTILINE)

T = TypeVar("T")


class BuildError(Exception):
    """A library could not be built or loaded. The text says why, in one line."""


@dataclass(frozen=True)
class Recipe:
    name: str
    compiler: tuple[str, ...]
    """The command, as `find_compiler` returns it. It must take `--version`, `-I`, `-c`, `-shared` and `-o`."""
    directory: Path
    """Holds the sources and every header of ours that they include."""
    sources: tuple[str, ...]
    """Relative to `directory`."""
    compile_flags: tuple[str, ...]
    """These name the target's features in full. `-march=native` would give different machines the same cache key."""
    link_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """A file in the cache."""

    name: str
    inputs: tuple[object, ...]
    """All that decides its content. Their `repr` is the cache key."""
    suffix: str
    make: Callable[[Path, Path], Path]
    """Takes an empty directory to work in and a path for the log of a failure, and returns the file that it made."""

    @functools.cached_property
    def stem(self) -> str:
        return f"{self.name}-{_checksum(repr(self.inputs).encode())}"


def once(build: Callable[..., object]) -> Any:
    """Like `functools.cache`, but a BuildError is remembered too, so that a failing build runs once in a process."""

    @functools.cache
    def outcome(*arguments: object) -> object:
        try:
            return build(*arguments)
        except BuildError as error:
            return BuildError(str(error))  # Without the traceback, which would keep the caller's tensors alive.

    def load(*arguments: object) -> object:
        if isinstance(result := outcome(*arguments), BuildError):
            raise BuildError(str(result))
        return result

    vars(load).update(cache_clear=outcome.cache_clear)
    return load


def find_compiler(variable: str, usual_names: Sequence[str]) -> tuple[str, ...]:
    """Return the command in the environment variable, with any arguments, or else the first usual name on PATH."""
    chosen = os.environ.get(variable, "").strip()
    if not chosen:
        for name in usual_names:
            if path := shutil.which(name):
                return (os.path.abspath(path),)
        names = " or ".join(dict.fromkeys(map(os.path.basename, usual_names)))
        raise BuildError(f"no compiler was found (install {names}, or set {variable})")
    with contextlib.suppress(ValueError):  # An unclosed quote.
        program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if path := shutil.which(program):
            return (os.path.abspath(path), *arguments)
    raise BuildError(f"the compiler {variable}={chosen!r} was not found")


def read_sources(directory: Path, sources: Sequence[str]) -> dict[str, bytes]:
    """Read the sources and every header under `directory` that they may include, by their relative paths.

    Each include is rewritten to that path. A build sees only these texts, so they are all that its cache key needs.
    """
    contents: dict[str, bytes] = {}
    queue = list(sources)

    def follow(parent: str, include: re.Match[bytes]) -> bytes:
        for start in (parent, ""):
            if (directory / (name := posixpath.normpath(posixpath.join(start, include[1].decode())))).is_file():
                queue.append(name)
                return f'#include "{name}"'.encode()
        return include[0]

    for name in queue:
        if name not in contents:
            text = (directory / name).read_bytes()
            contents[name] = _INCLUDE.sub(functools.partial(follow, posixpath.dirname(name)), text)
    return contents


def load_library(recipe: Recipe) -> ctypes.CDLL:
    """Load the recipe's library: prebuilt, from the cache, or newly built."""
    return load_target(_library(recipe), lambda path: ctypes.CDLL(str(path)))


def cache_library(recipe: Recipe) -> Path:
    """Build the library into the cache if need be. It is not loaded, so it may be for another processor."""
    return cache_target(_library(recipe))


def load_target(target: Target, load: Callable[[Path], T]) -> T:
    """Call `load` on the file: prebuilt, from the cache, or newly built."""
    try:
        cache, prebuilt = cache_directory() / _KERNELS, os.path.expanduser(os.environ.get("INFCTX_PREBUILT_DIR", ""))
        found = (prebuilt and _find_intact(Path(prebuilt, _KERNELS).absolute(), target)) or _find_intact(cache, target)
        return load(found) if found else _build_and_load(target, cache, load)
    except OSError as error:
        raise BuildError(f"{target.name} could not be built or loaded ({error})") from error


def cache_target(target: Target) -> Path:
    """Return the file in the cache, building it if need be."""
    cache = cache_directory() / _KERNELS
    try:
        return _find_intact(cache, target) or _build_and_publish(target, _new_work_directory(cache))
    except OSError as error:
        raise BuildError(f"{target.name} could not be built in {cache} ({error.strerror})") from error


def _library(recipe: Recipe) -> Target:
    try:
        version = subprocess.run([*recipe.compiler, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
        contents = read_sources(recipe.directory, recipe.sources)
    except OSError as error:
        raise BuildError(f"{recipe.name} could not be built or loaded ({error})") from error
    system = (platform.system(), platform.machine(), platform.libc_ver())
    inputs = (_ninja_file(recipe), version, contents, system)
    return Target(recipe.name, inputs, ".so", functools.partial(_compile, recipe, contents))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _find_intact(cache: Path, target: Target) -> Path | None:
    """Find the target's file, and remove damaged copies: loading a truncated library would kill the process."""
    with contextlib.suppress(OSError):
        for path in sorted(cache.glob(f"{target.stem}-*{target.suffix}")):
            with contextlib.suppress(OSError):
                if path.stem.endswith(_checksum(path.read_bytes())):
                    return path
                path.unlink()
    return None


def _build_and_load(target: Target, cache: Path, load: Callable[[Path], T]) -> T:
    try:
        work = _new_work_directory(cache)
    except OSError as error:
        with tempfile.TemporaryDirectory(prefix="infctx-", ignore_cleanup_errors=True) as directory:
            built = target.make(Path(directory), Path(directory).with_name(f"{target.stem}.log"))
            _warn_unwritable(cache, error.strerror)
            return load(built)
    return load(_build_and_publish(target, work))


@functools.cache
def _warn_unwritable(cache: Path, cause: str | None) -> None:
    logger.warning(
        f"Cannot write to the cache {cache} ({cause}), so every run builds its kernels anew. "
        "Set INFCTX_CACHE_DIR to a writable directory."
    )


def _new_work_directory(cache: Path) -> Path:
    cache.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_work(cache)
    return Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=cache))


def _build_and_publish(target: Target, work: Path) -> Path:
    cache = work.parent
    try:
        built = target.make(work, cache / f"{target.stem}.log")
        # Another process may have finished meanwhile.
        return _find_intact(cache, target) or built.rename(
            cache / f"{target.stem}-{uuid.uuid4().hex[:8]}-{_checksum(built.read_bytes())}{target.suffix}"
        )
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _remove_abandoned_work(cache: Path) -> None:
    for directory in cache.glob(f"{_WORK_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - directory.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(directory)


def _compile(recipe: Recipe, contents: dict[str, bytes], work: Path, failure_log: Path) -> Path:
    # With a copy of the sources, the ninja file holds no path that needs escaping, nor one that varies by install.
    for name, text in contents.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(text)
    (work / "build.ninja").write_text(_ninja_file(recipe), encoding="utf-8")
    log = work / "build.log"
    with log.open("wb") as output:
        result = subprocess.run([_find_ninja(), "-v"], cwd=work, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if result.returncode:
        raise BuildError(f"{recipe.compiler[0]} failed to build {recipe.name} (see {log.replace(failure_log)})")
    return work / _LIBRARY


def _ninja_file(recipe: Recipe) -> str:
    objects = [f"{source}.o" for source in recipe.sources]
    steps = [
        (output, [source], [*recipe.compiler, *recipe.compile_flags, "-I.", "-c", source, "-o", output])
        for source, output in zip(recipe.sources, objects, strict=True)
    ]
    steps.append((_LIBRARY, objects, [*recipe.compiler, *recipe.link_flags, "-shared", *objects, "-o", _LIBRARY]))
    lines = ["rule run", "  command = $step"]
    for output, inputs, command in steps:
        lines += [f"build {output}: run {' '.join(inputs)}", f"  step = {shlex.join(command).replace('$', '$$')}"]
    return "\n".join(lines) + "\n"


def _find_ninja() -> str:
    """Prefer the pip package's program, which is not on PATH unless its environment is activated."""
    directories = os.get_exec_path()
    with contextlib.suppress(ImportError):
        import ninja

        directories.insert(0, ninja.BIN_DIR)
    if (path := shutil.which("ninja", path=os.pathsep.join(filter(None, directories)))) is None:
        raise BuildError("ninja was not found (run `pip install ninja`)")
    return os.path.abspath(path)
