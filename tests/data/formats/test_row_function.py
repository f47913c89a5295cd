import sys
from itertools import islice

import pytest

from infctx.config.data import DataOptions
from infctx.data.streaming import StreamedData
from infctx.errors import UserError

KEYS = {"row_function": "my_rows.convert"}


@pytest.fixture
def define(project, monkeypatch):
    """Write the body of my_rows.convert, in a working directory that is not on the path."""
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    project.write_rows({"n": 1}, {"n": 2.5}, {"n": 3})
    return lambda body, top="": (project.root / "my_rows.py").write_text(f"{top}\ndef convert(row):\n    {body}\n")


def test_a_function_maps_drops_and_splits_rows(project, define):
    define(
        "n = row['n']; return {1: None, 2.5: {'prompt': 'q', 'completion': n * 2}}.get(n, [{'text': n}, {'text': 'x'}])"
    )
    assert sorted(project.shown(**KEYS)) == ["3$", "_5.0$", "x$"]
    assert (
        "1 rows for which data.row_function returned nothing" in project.prepare(**KEYS).stats["Source data"].summary()
    )
    stream = StreamedData(DataOptions(**project.keys(streaming=True, **KEYS)), None)
    assert project.show(islice(stream.samples(None, 0), 3)) == ["_5.0$", "3$", "x$"]


def test_a_function_may_yield_token_ids(project, define):
    define("yield {'input_ids': [97, 98, 99 + int(row['n'])], 'labels': [-100, 98, -100]}")
    assert project.shown(**KEYS) == ["_b_"] * 3


def test_a_function_gets_the_whole_row(project, define):
    project.write_rows(*({"items": [{"text": text}], "input_ids": [1]} for text in "ab"))
    define("return row['items']")
    assert sorted(project.shown(**KEYS)) == ["a$", "b$"]


def test_an_edit_to_the_function_or_what_it_imports_rebuilds(project, define):
    def built(prefix, suffix):
        (project.root / "my_words.py").write_text(f"PREFIX = {prefix!r}")
        define(f"return {{'text': PREFIX + str(row['n']) + {suffix!r}}}", "from my_words import PREFIX")
        stream = StreamedData(DataOptions(**project.keys(streaming=True, **KEYS)), None)
        return min(project.shown(**KEYS)), project.prepare(**KEYS).fingerprint, stream.fingerprint

    first, second, third, again = built("a", "x"), built("a", "y"), built("b", "y"), built("a", "x")
    assert [first[0], second[0], third[0]] == ["a1x$", "a1y$", "b1y$"]
    assert len({*first, *second, *third}) == 9
    assert again == first


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("my_rows.convert", "return {'text': 1 / (row['n'] - 3)}", r"line 3: .*ZeroDivisionError.*my_rows.py, line 3"),
        ("my_rows.convert", "raise SystemExit(0)", "line 1: .*SystemExit"),
        ("my_rows.convert", "return 'words'", "line 1: .*returned 'words'"),
        ("my_rows.convert", "return {'text': {1}}", "line 1: .*holds a set"),
        ("my_rows.convert", "return {'text': 'a', 'images': ['a.png']}", "line 1: the column 'images'"),
        ("my_rows.convert", "return (", "Importing .*SyntaxError"),
        ("my_rows.conver", "pass", "no function 'conver'. Did you mean 'convert'"),
        ("my_row.convert", "pass", r"no module 'my_row'.*my_row\.py"),
        ("my_rows.py:convert", "pass", "must be module.name"),
    ],
)
def test_mistakes_name_the_row_or_the_key(project, define, path, body, message):
    define(body)
    with pytest.raises(UserError, match=message):
        project.prepare(row_function=path)
