import pytest

from infctx.config.data import DataOptions
from infctx.data.sources.open import open_source
from infctx.errors import UserError

WHOLE_FILES = {"source": "text", "text_rechunk_size": 0}


def test_a_text_file_is_one_document_with_its_line_breaks(project):
    project.write("b.txt", "one\n\n\ntwo\n")
    project.write("a/deep.TXT", "x")
    assert project.shown(**WHOLE_FILES) == ["x$", "one\n\n\ntwo\n$"]


def test_sample_by_line(project, caplog):
    project.write("a.txt", "one\n\n two\n")
    assert project.shown(**WHOLE_FILES, source_dataset_params={"sample_by": "line"}) == ["one$", " two$"]
    assert "dropped 1 rows whose text is empty" in caplog.text


def test_delimiter(project):
    project.write("a.csv", "prompt;completion\na;b,c\nd;e\n")
    assert project.shown(source="csv", source_dataset_params={"delimiter": ";"}) == ["_b,c$", "_e$"]


def test_stray_files_are_skipped_and_the_visible_ones_named(project, caplog):
    for name in ["a.txt", "b.txt", ".DS_Store", "._a.txt", ".git/x.txt", "__MACOSX/a.txt", "README.md", "c.png"]:
        project.write(name, name)
    assert project.shown(**WHOLE_FILES) == ["a.txt$", "b.txt$"]
    assert ": README.md, c.png. " in caplog.text


def test_data_files_picks_by_pattern(project):
    for name in ["a.py", "b.txt", "lib/c.py", ".venv/d.py"]:
        project.write(name, name)
    assert project.shown(**WHOLE_FILES, source_dataset_params={"data_files": "**/*.py"}) == ["a.py$", "lib/c.py$"]


def test_a_single_file_may_have_any_name(project):
    file = project.write("corpus", "abcde")
    assert project.shown(source="text", source_data_dir=str(file), text_rechunk_size=3) == ["abc", "de$"]


def test_linked_directories_are_followed_once(project):
    project.write("a.txt", "a")
    (project.root / "elsewhere").mkdir()
    (project.root / "elsewhere/b.txt").write_text("b")
    (project.source / "link").symlink_to(project.root / "elsewhere")
    (project.source / "loop").symlink_to(project.source)
    assert project.shown(**WHOLE_FILES) == ["a$", "b$"]


def test_a_broken_link_is_an_error(project):
    project.write("a.txt", "a")
    (project.source / "b.txt").symlink_to("gone")
    with pytest.raises(UserError, match=r"No such file.*b\.txt"):
        project.prepare(**WHOLE_FILES)


def test_a_test_file_is_held_out_beside_a_training_file(project, caplog):
    project.write("test.txt", "a")
    project.write("train.txt", "b")
    data = project.prepare(**WHOLE_FILES)
    assert (project.show(data.train), project.show(data.test)) == (["b$"], ["a$"])
    assert "Test or validation data by name: test.txt" in caplog.text


def test_the_kind_may_be_in_capitals(project):
    project.write("a.txt", "abcde")
    assert project.shown(source="TEXT", text_rechunk_size=3) == ["abc", "de$"]


def test_json_is_trained_as_text_only_on_request(project):
    keys = WHOLE_FILES | {"source_data_dir": str(project.write("a.jsonl", '{"text": "a"}\n{"text": "b"}'))}
    with pytest.raises(UserError, match=r"(?s)Set `source: json`.*sample_by: document"):
        project.prepare(**keys)
    [row] = open_source(DataOptions(**project.keys(**keys, source_dataset_params={"sample_by": "document"})))
    assert row.cells == {"text": '{"text": "a"}\n{"text": "b"}'}


def test_a_data_path_inside_the_source_directory_is_not_read_as_source(project):
    project.write_texts("a", "b")
    inside = str(project.source / "built")
    assert project.prepare(data_path=inside).fingerprint == project.prepare(data_path=inside).fingerprint


def test_validation_files_inside_the_source_directory_are_not_trained_on(project):
    train, test = project.write("a.txt", "a"), project.write("held/b.txt", "b")
    source = open_source(DataOptions(**project.keys(source="text", validation_data_dir=str(test.parent))))
    assert [row.cells for row in source] == [{"text": "a"}]
    assert [row.cells for row in source.test] == [{"text": "b"}]
    assert (source.files, source.test.files) == ([train, test], [test])


def test_moving_a_file_to_validation_changes_the_identity(project):
    last = [project.write(name, name) for name in ("a.txt", "b.txt")][-1]
    whole = open_source(DataOptions(**project.keys(source="text")))
    divided = open_source(DataOptions(**project.keys(source="text", validation_data_dir=str(last))))
    assert whole.files == divided.files
    assert whole.identity == "" != divided.identity


def test_validating_on_the_training_file_is_refused(project):
    file = str(project.write_texts("a"))
    with pytest.raises(UserError, match="holds the file that is trained on"):
        open_source(DataOptions(**project.keys(source_data_dir=file, validation_data_dir=file)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "./no/such/folder"}, "'./no/such/folder', which is not a kind of file"),
        ({"source": __file__}, "which is a file. Name it in data.source_data_dir"),
        ({"source_dataset_split": "test"}, "source_dataset_split is 'test', but these json files have no splits"),
        ({"validation_data_dir": "nowhere"}, "validation_data_dir is 'nowhere', which does not exist"),
        ({"validation_data_dir": "a", "source_validation_split": "b"}, "both set"),
        ({"source_dataset_params": {"encoding": "klingon"}}, "encoding is 'klingon'"),
        ({"source": "jsonl"}, "Did you mean 'json'"),
        ({"source_data_dir": None}, "source_data_dir is not set"),
        ({"source_data_dir": "nowhere"}, "'nowhere', which does not exist"),
        ({"source": "csv"}, r"no files that end in \.csv, \.tsv; it holds rows\.jsonl"),
        ({"source_dataset_params": {"sample_by": "line"}}, "'sample_by', but source: json takes only"),
        ({"source_dataset_params": {"data_files": {"test": "a"}}}, "data_files is {'test': 'a'}"),
        ({"source": "text", "source_dataset_params": {"sampleby": "line"}}, "Did you mean 'sample_by'"),
        ({"source": "text", "source_dataset_params": {"sample_by": "word"}}, "sample_by is 'word'"),
        ({"source": "csv", "source_dataset_params": {"delimiter": ";;"}}, "one character"),
    ],
)
def test_mistakes(project, keys, message):
    project.write_texts("a", "b")
    with pytest.raises(UserError, match=message):
        project.prepare(**keys)
    assert not project.data_path.exists()
