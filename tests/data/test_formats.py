import pytest

from infctx.errors import UserError

PAIRS = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "Hi", "completion": " there"}]


def test_each_answer_is_trained_with_one_end_token(project):
    project.write_rows(*PAIRS)
    data = project.prepare()
    assert project.show(data.train) + project.show(data.test) == ["____4$", "__ there$"]
    assert data.train[0].tokens.tolist() == list(b"2+2=4\0")
    assert data.train.targets == 2


def test_disable_prompt_completion_mask(project):
    project.write_rows(*PAIRS)
    assert project.shown(disable_prompt_completion_mask=True) == ["2+2=4$", "Hi there$"]


def test_add_end_token(project, caplog):
    project.write_rows(*PAIRS, {"text": "x"})
    assert project.shown(add_end_token=False) == ["____4", "__ there"]
    assert "dropped 1 rows with no trained token" in caplog.text


def test_a_written_end_token_is_not_doubled(project):
    project.write_texts("Hello<|endoftext|>", "b")
    assert project.prepare(tokenizer="world").train[0].tokens.tolist() == [33155, 0]
    as_text = project.prepare(tokenizer="world", world_add_endoftext_token=False).train[0].tokens.tolist()
    assert as_text.index(0) == len(as_text) - 1 > 2


def test_no_token_spans_prompt_and_completion(project):
    project.write_rows({"prompt": "Hello ", "completion": "Hello"}, {"text": "b"})
    sample = project.prepare(tokenizer="world").train[0]
    assert sample.tokens.tolist() == [33155, 33, 33155, 0]
    assert sample.mask.tolist() == [False, False, True, True]


def test_formats_mix_within_a_file(project, caplog):
    project.write_rows(PAIRS[0], {"text": "plain"}, {**PAIRS[0], "text": "no"}, {"prompt": None, "completion": "c"})
    assert project.shown() == ["____4$", "plain$", "____4$", "c$"]
    assert "read 4 rows (3 as prompt/completion, 1 as text); dropped none" in caplog.text


def test_formats_mix_within_a_table(project):
    project.write("a.csv", "prompt,completion,text\na,b,\n,,c\n")
    assert project.shown(source="csv") == ["_b$", "c$"]


def test_empty_rows_are_counted_at_every_run(project, caplog):
    project.write_rows(*PAIRS, {"prompt": "a", "completion": ""}, {"text": None}, {"text": " "}, {})
    for _ in range(2):
        caplog.clear()
        assert len(project.shown()) == 2
        (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
        assert "dropped 3 rows whose text is empty, 1 rows whose completion is empty" in warning


def test_custom_text_key_comes_first(project):
    project.write_rows({"text": "a"}, {"code": "b", "text": "no", "instruction": "no", "output": "no"})
    assert project.shown(custom_text_key="code") == ["a$", "b$"]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"code": "a", "text": "b"}, {"custom_text_key": "cod"}, "custom_text_key is 'cod'.*Did you mean 'code'"),
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, {}, "line 2: .*not supported yet"),
        ({"prompt": "a", "answer": "b"}, {}, r"line 2: the row has the columns \['prompt', 'answer'\]"),
        ({"messages": [{"role": "user", "content": "a"}]}, {}, r"line 2: the row has the columns \['messages'\]"),
    ],
)
def test_a_row_is_never_trained_some_other_way(project, row, keys, message):
    project.write_rows({"code": "a", "text": "b"}, row)
    with pytest.raises(UserError, match=message):
        project.prepare(**keys)
