import pytest

from infctx.data.preview import legend, render
from tests.data.rows import built_in, encoded, tokenizer_called


def previewed(cells, color=False, limit=100, starts=(), tokenizer=None):
    tokenizer = tokenizer or built_in("bytes")
    (row,) = encoded([cells], tokenizer)
    return render(row._replace(starts=starts), tokenizer, color, limit)


@pytest.mark.parametrize("name", ["bytes", "world", "bpe", "llama"])
def test_trained_and_masked_text_are_told_apart(name, tmp_path):
    row = {"messages": [{"role": "user", "content": "好"}, {"role": "assistant", "content": "a\n鬱"}]}
    result = previewed(row, tokenizer=tokenizer_called(name, tmp_path))
    assert result == "«User: 好↵»\n«↵»\n«Assistant:»⟦ a↵⟧\n⟦鬱⟨end⟩⟧"


def test_color():
    assert previewed({"prompt": "a", "completion": "b"}, color=True) == "\x1b[2ma\x1b[0m\x1b[1;32mb⟨end⟩\x1b[0m"
    assert "\x1b[1;32mtrained" in legend(True)
    assert "⟦trained text⟧" in legend(False)


def test_a_first_token_is_never_shown_as_trained():
    assert previewed({"text": "好b"}) == "«好»⟦b⟨end⟩⟧"
    assert previewed({"text": "ab\0cd"}, starts=(3,)) == "«a»⟦b⟨end⟩⟧\n⟨new document⟩\n«c»⟦d⟨end⟩⟧"


def test_text_cannot_pass_for_a_mark_or_steer_the_terminal():
    assert previewed({"text": "a\x1b[2m\r\t«\u202e"}) == "«a»⟦\\x1b[2m\\r⇥\\xab\\u202e⟨end⟩⟧"


def test_the_middle_of_a_long_row_is_left_out():
    result = previewed({"prompt": "abcd", "completion": "efghi"}, limit=4)
    assert result == "«ab»\n⟨6 tokens not shown, 4 of them trained⟩\n⟦i⟨end⟩⟧"
