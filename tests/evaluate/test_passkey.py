import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from infctx.errors import UserError
from infctx.evaluate.compare import comparison_figure
from infctx.evaluate.passkey import PasskeyResult, PasskeyTest
from infctx.evaluate.scorer import Scorer
from infctx.model.layers import Head
from infctx.model.state import LayerState
from infctx.ops.backends import Backend
from infctx.tokenizer import load_tokenizer
from tests.tokenizer.test_tokenizer import save_tokenizer


class Copier(nn.Module):
    """Remembers its last `memory` bytes. It goes on as they did after an earlier "key is ", for `digits` digits."""

    def __init__(self, memory, digits=5):
        super().__init__()
        self.memory, self.digits, self.head = memory, digits, Head(256, 256, bias=False)
        self.head.weight.data = 30 * torch.eye(256)
        self.emb, self.spec = self.head, SimpleNamespace(has_initial_state=False)

    def backend_on(self, device, dtype):
        return Backend(dtype)

    def forward(self, tokens, state, resets, head_fn, state_only, group):
        kept = torch.zeros(len(tokens), self.memory, dtype=torch.uint8) if state is None else state[0].wkv.clone()
        guesses = torch.zeros_like(tokens)
        for lane, row in enumerate(tokens.tolist()):
            text, starts = bytes(kept[lane].tolist()), [False] * len(row) if resets is None else resets[lane].tolist()
            for index, token in enumerate(row):
                text = (bytes(self.memory) if starts[index] else text)[1:] + bytes([token])
                if (so_far := re.search(rb"key is (\d*)\Z", text[-12:])) and len(so_far[1]) < self.digits:
                    earlier = re.search(so_far[0] + rb"(\d)", text)
                    guesses[lane, index] = earlier[1][0] if earlier else 0
            kept[lane] = torch.tensor(list(text))
        hidden = nn.functional.one_hot(guesses, 256).float()
        return None if state_only else head_fn(hidden), (LayerState(kept, kept, kept),)


def run(model):
    test = PasskeyTest(load_tokenizer("bytes"), 256, [600, 200], [0, 50, 100], trials=2, seed=0)
    return test.run(Scorer(model, ctx_len=101, microbatch_size=3))


def test_a_model_finds_the_keys_within_its_memory_and_no_others():
    cells = run(Copier(memory=350))
    found = {(200, 0): 2, (200, 50): 2, (200, 100): 2, (600, 0): 0, (600, 50): 2, (600, 100): 2}
    assert {(cell.length, cell.depth): cell.found for cell in cells} == found
    assert [cell.key_probability for cell in cells] == pytest.approx([count / 2 for count in found.values()], abs=1e-6)
    result = PasskeyResult(0, 10 / 12, cells)
    assert result.table().splitlines()[2].split() == ["600", "0/2", "2/2", "2/2", "67%", "0.667"]
    plot = comparison_figure({"copier": result}).axes[0]
    assert plot.images[0].get_array().tolist() == [[100, 0], [100, 100], [100, 100]]


@pytest.mark.parametrize(("memory", "digits", "found"), [(700, 5, 12), (30, 5, 0), (700, 4, 0)])
def test_all_or_none(memory, digits, found):
    assert sum(cell.found for cell in run(Copier(memory, digits))) == found


@pytest.mark.parametrize("name", ["bytes", "world", "local"])
def test_prompts_have_their_length_and_depth_and_hold_their_key(name, tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path) if name == "local" else name)

    def examples(lengths, seed=0):
        return list(PasskeyTest(tokenizer, tokenizer.vocab_size, lengths, [0, 30, 100], 1, seed).examples())

    keys = []
    for number, example in enumerate(examples([333, 1001])):
        length, depth = (333, 1001)[number // 3], (0, 30, 100)[number % 3]
        tokens = np.append(example.inputs, example.targets[-1])
        assert (1 + np.flatnonzero(example.trained)).tolist() == list(range(length, len(tokens)))
        prompt, answer = ("".join(tokenizer.stream(part)) for part in np.split(tokens, [length]))
        keys.append(key := answer.strip())
        assert re.findall(r"\d+", prompt) == [key, key]
        assert "".join(tokenizer.stream(tokens)).endswith(f"The pass key is {key}")
        before, after = map(len, re.search(r"(?s)it\.\n\n(.*)\nThe pass.*?\n(.*)\n\nWhat", prompt).groups())
        assert 100 * before / (before + after) == pytest.approx(depth, abs=2)
    assert len(set(keys)) == 6
    assert np.array_equal(examples([1001])[2].targets, example.targets)
    assert not np.array_equal(examples([1001], seed=1)[2].targets, example.targets)


def test_what_cannot_be_tested_is_refused():
    with pytest.raises(UserError, match=r"--lengths has 100, .* take 154 tokens"):
        PasskeyTest(load_tokenizer("bytes"), 256, [100, 500], [0], 1, 0)
    with pytest.raises(UserError, match="knows only 50 tokens"):
        PasskeyTest(load_tokenizer("bytes"), 50, [500], [0], 1, 0)
