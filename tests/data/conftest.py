import json
import logging

import pytest

from infctx.config.data import DataOptions
from infctx.data.prepare import prepare_data


class Project:
    """A source directory and a data_path. It uses the bytes tokenizer, so that tokens read as text."""

    def __init__(self, root):
        self.root = root
        self.source = root / "source"
        self.data_path = root / "datapath"
        self.source.mkdir()

    def write(self, name, content):
        file = self.source / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def write_rows(self, *rows):
        return self.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def write_texts(self, *texts):
        return self.write_rows(*({"text": text} for text in texts))

    def keys(self, **keys):
        paths = {"data_path": str(self.data_path), "source_data_dir": str(self.source)}
        return {**paths, "source": "json", "tokenizer": "bytes", **keys}

    def prepare(self, vocab_size=None, **keys):
        return prepare_data(DataOptions(**self.keys(**keys)), vocab_size)

    def files(self):
        """Everything in the project's directory, with the content of each file."""
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}

    def shown(self, **keys):
        """The training rows and then the test rows."""
        data = self.prepare(**keys)
        return self.show(data.train) + self.show(data.test)

    @staticmethod
    def show(split):
        """Each row as text, with _ for a masked byte and $ for the end token."""
        rows = (bytes(t if m else ord("_") for t, m in zip(s.tokens.tolist(), s.mask, strict=True)) for s in split)
        return [row.decode(errors="replace").replace("\0", "$") for row in rows]


@pytest.fixture
def project(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="infctx")
    return Project(tmp_path)
