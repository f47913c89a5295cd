"""Tell from a path what kind of data it holds."""

from pathlib import Path

from infctx.data.sources.binidx import is_stem
from infctx.data.sources.files import extension, kind_of
from infctx.data.sources.local import is_saved, walk
from infctx.data.store.manifest import MANIFEST_FILE
from infctx.errors import UserError, did_you_mean


def source_keys(location: str, kind: str | None = None) -> dict[str, str]:
    """Return the `data:` keys that name this file or directory. For a prepared dataset that is only data_path."""
    path = Path(location).expanduser()
    if not (path.exists() or is_stem(path)):
        neighbors = map(str, path.parent.glob("*"))
        hint = did_you_mean(location, neighbors) or " For a Hugging Face dataset, use --data.source=NAME."
        raise UserError(f"The data {location!r} does not exist.{hint}")
    if (path / MANIFEST_FILE).is_file():
        return {"data_path": location}
    if is_saved(path):
        return {"source": str(path.absolute())}
    return {"source": kind or ("binidx" if is_stem(path) else _kind(path)), "source_data_dir": location}


def _kind(path: Path) -> str:
    try:
        files = list(walk(path)) if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"The directory {str(path)!r} cannot be read: {error}") from error
    kinds = {"tsv" if extension(file) == ".tsv" else kind for file in files if (kind := kind_of(file))}
    if len(kinds) > 1:
        raise UserError(
            f"{str(path)!r} holds files of several kinds: {', '.join(sorted(kinds))}. "
            f"Choose one, as in --data.source={min(kinds)}."
        )
    return kinds.pop() if kinds else "text"
