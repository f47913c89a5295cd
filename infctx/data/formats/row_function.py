"""`data.row_function`: the user's Python function that rewrites each row before it is read."""

import ast
import hashlib
import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from infctx.data.sources.row import LongText, Number, Row
from infctx.errors import UserError, did_you_mean, first_line

# The content of each source file when it was imported, by working directory and file.
_imported: dict[tuple[Path, Path], bytes] = {}


class RowFunction:
    def __init__(self, path: str) -> None:
        self._key = f"data.row_function ({path})"
        self._function, _ = _load(path)

    def rows(self, row: Row) -> list[Row]:
        """Return the rows that the function makes of `row`: none, one or several."""
        try:
            result = self._function(_to_python(row.cells))
            results = list(result) if isinstance(result, list | tuple | Iterator) else [result]
        except (Exception, SystemExit) as error:
            raise row.error(
                f"{self._key} raised {_described(error)}. The row has the columns {list(row.cells)}.\n"
                "Fix the function, or have it return None to drop such a row."
            ) from error
        return [replace(row, cells=self._cells(row, each)) for each in results if each is not None]

    def _cells(self, row: Row, result: object) -> dict[str, object]:
        if not isinstance(result, Mapping):
            raise row.error(
                f'{self._key} returned {result!r:.60}. It must return a dict such as {{"text": ...}} or '
                '{"messages": [...]}, a list of such dicts, or None to drop the row.'
            )
        try:
            return {str(name): _from_python(value) for name, value in result.items()}
        except (TypeError, RecursionError) as error:
            raise row.error(f"{self._key} returned a row that is not JSON: {first_line(error)}.") from error


def row_function_digest(path: str) -> str:
    """Hash the source of the function's module, and of the modules in the working directory that it imports."""
    function, module = _load(path)
    sources = list(_sources(module).values())
    if not sources:  # The function was typed into a notebook.
        try:
            sources = [inspect.getsource(function).encode()]
        except (OSError, TypeError) as error:
            raise UserError(f"data.row_function ({path}) has no source code. Define it in a .py file.") from error
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def _load(path: str) -> tuple[Callable[[object], object], ModuleType]:
    module_name, _, name = path.rpartition(".")
    _forget_changed_modules()
    directory, writes_no_bytecode = str(Path.cwd()), sys.dont_write_bytecode
    if directory not in sys.path:
        sys.path.append(directory)  # For imports inside the function.
    sys.path.insert(0, directory)
    # Cached bytecode is matched by size and whole seconds, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(
                f"data.row_function is {path!r}, but there is no module {module_name!r}. "
                f"Put the function in {Path(directory, *module_name.split('.'))}.py."
            ) from error
        raise UserError(f"Importing data.row_function ({path}) raised {_described(error)}.") from error
    finally:
        sys.path.remove(directory)
        sys.dont_write_bytecode = writes_no_bytecode
    _imported.update({(Path.cwd(), file): content for file, content in _sources(module).items()})
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(
            f"data.row_function is {path!r}, but {getattr(module, '__file__', None) or module_name} has no function "
            f"{name!r}.{did_you_mean(name, vars(module))} Define it there, or name another module."
        )
    return function, module


def _forget_changed_modules() -> None:
    """Drop edited modules from `sys.modules`, so that a long-lived process runs the code that it fingerprints."""
    here = Path.cwd()
    if all(cwd == here and file.is_file() and file.read_bytes() == text for (cwd, file), text in _imported.items()):
        return
    files = {str(file) for _, file in _imported}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
    _imported.clear()


def _sources(module: ModuleType) -> dict[Path, bytes]:
    own = getattr(module, "__file__", None)
    files, sources = [Path(own)] if own else [], {}
    for file in files:  # The list grows as imports are found.
        if file not in sources and file.is_file():
            sources[file] = file.read_bytes()
            if file.suffix == ".py":
                files += _local_imports(file, sources[file])
    return sources


def _local_imports(file: Path, source: bytes) -> Iterator[Path]:
    """Yield each file in the working directory that an import statement could mean, whether or not it exists."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # Importing the file reports this.
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for alias in node.names:
            place = file.joinpath(*[".."] * level).resolve() if level else Path.cwd()
            for part in f"{package}.{alias.name}".strip(".").split("."):
                if part == "infctx":
                    break
                place /= part
                yield from (place.with_name(f"{part}.py"), place / "__init__.py")


def _described(error: BaseException) -> str:
    """Name the error and the first line of the user's code that led to it."""
    others = (__file__, importlib.__file__, "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def _to_python(value: object) -> object:
    """Copy a cell, with numbers as int or float. The readers keep them as the text that was typed."""
    if isinstance(value, Number):
        return int(value) if value.removeprefix("-").isdigit() else float(value)
    if isinstance(value, LongText):
        return "".join(value.pieces())
    if isinstance(value, dict):
        return {key: _to_python(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_python(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _from_python(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float):
        return None if isinstance(value, float) and math.isnan(value) else Number(value)
    if isinstance(value, Mapping):
        return {str(key): _from_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_python(item) for item in value]
    raise TypeError(f"it holds a {type(value).__name__}. Use text, numbers, booleans, lists and dicts")
