import sys

import pytest

from infctx.config.data import DataOptions
from infctx.data.sources.open import open_source


@pytest.fixture
def opened(tmp_path, caplog):
    """Opens a source with these keys; further arguments are its source_dataset_params."""

    def open_it(source, keys=None, streaming=False, **parameters):
        keys = {"data_path": str(tmp_path / "datapath"), "source_dataset_params": parameters, **(keys or {})}
        return open_source(DataOptions(source=str(source), **keys), streaming)

    return open_it


@pytest.fixture
def limit_rows(monkeypatch):
    """Lowers the limit on the size of a row."""

    def limit(size):
        for name, module in list(sys.modules.items()):
            if name.startswith("infctx.data.sources.") and hasattr(module, "MAX_ROW_SIZE"):
                monkeypatch.setattr(module, "MAX_ROW_SIZE", size)

    return limit


@pytest.fixture
def read(tmp_path, opened):
    """The cells of the rows of one file with this content."""

    def read_it(kind, content, name="file", keys=None, **parameters):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.cells for row in opened(kind, {"source_data_dir": str(file), **(keys or {})}, **parameters)]

    return read_it
