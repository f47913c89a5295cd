import gc

import pytest
import torch

from infctx.bptt.state_stack import StateStack
from infctx.errors import UserError
from infctx.model.state import LayerState, state_tensors


def states():
    """Of 144 bytes at first. Later ones have fewer lanes."""
    return [(LayerState(*(torch.randn(lanes, 4) for _ in range(3))),) for lanes in (3, 3, 2, 2, 1)]


@pytest.mark.parametrize(("budget", "in_memory"), [(0, 0), (300, 2), (1e9, 5)])
def test_states_come_back_from_memory_or_disk(tmp_path, monkeypatch, caplog, budget, in_memory):
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path))
    stack, pushed = StateStack(5, budget=budget), states()
    for state in pushed:
        stack.push(state)
    assert stack._block.nbytes == 144 * in_memory
    assert caplog.text.count(str(tmp_path)) == (in_memory < 5)
    assert not any(tmp_path.iterdir())
    for state in reversed(pushed):
        assert all(map(torch.equal, state_tensors(stack.pop()), state_tensors(state)))


def test_a_disk_that_cannot_take_them(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(UserError, match="INFCTX_CACHE_DIR"):
        StateStack(5, budget=0).push(states()[0])


@pytest.mark.parametrize("budget", [0, 1e9])
def test_no_tensor_is_kept_for_each_state(tmp_path, monkeypatch, budget):
    def live_tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path))
    stack, state = StateStack(20, budget=budget), states()[0]
    stack.push(state)
    before = live_tensors()
    for _ in range(19):
        stack.push(state)
    assert live_tensors() <= before
    assert all(torch.equal(stack.pop()[0].wkv, state[0].wkv) for _ in range(20))
