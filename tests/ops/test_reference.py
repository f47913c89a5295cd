"""The reference against closed forms, which share no code with it."""

import math

import pytest
import torch

from tests.ops.cases import GENERATIONS, MATRIX_GENERATIONS, assert_close, make_case

SHAPE = (1, 7, 1, 3)


def closed_form(r, k, v, w, state, resets, backend, u=None, a=None, b=None):
    """Unrolled: the state is a sum of written outer products, each times the transitions that followed it."""
    r, k, v, w = (x.expand(SHAPE)[0, :, 0] for x in (r, k, v, w))
    if u is None:
        rates = math.exp(-0.5) / (1 + torch.exp(-w))
        transitions = torch.diag_embed(torch.exp(-rates)) + torch.einsum("ti,tj->tij", a[0, :, 0], b[0, :, 0])
    else:
        transitions = torch.diag_embed(torch.exp(-torch.exp(w)))
    transitions = transitions * ~resets[0, :, None, None]
    written = [state[0, 0], *torch.einsum("ti,tj->tij", v, k)]
    identity = torch.eye(SHAPE[-1], dtype=torch.float64)
    states = torch.stack(
        [
            sum(torch.linalg.multi_dot([written[s], identity, *transitions[s:t]]) for s in range(t + 1))
            for t in range(len(written))
        ]
    )
    if u is None:
        y = torch.einsum("tij,tj->ti", states[1:], r)
    else:
        y = torch.einsum("tij,tj->ti", states[:-1], r * ~resets[0, :, None]) + v * (r * u * k).sum(-1, keepdim=True)
    return y.view(SHAPE), states[None, -1:]


def closed_form_v4(k, v, w, u, state, resets, backend):
    """Attention: a softmax over the initial state, or the tokens since the last reset, and the token itself."""
    keys, values = torch.cat([state[0, 1:], k[0]]), torch.cat([state[0, :1], v[0]])

    def past(first, stop):
        ages = torch.arange(stop - first).flip(0)[:, None]
        return keys[first:stop] - ages * w.exp()

    first, outputs = 0, []
    for t in range(1, len(keys)):
        first = t if resets[0, t - 1] else first
        weights = torch.cat([past(first, t), u + keys[t : t + 1]]).softmax(0)
        outputs.append((weights * values[first : t + 1]).sum(0))
    logits = past(first, len(keys))
    return torch.stack(outputs)[None], torch.stack([(logits.softmax(0) * values[first:]).sum(0), logits.logsumexp(0)])[
        None
    ]


@pytest.mark.parametrize("positions", [(), (0,), (3, 6)], ids=str)
@pytest.mark.parametrize("generation", GENERATIONS)
def test_reference_equals_the_closed_form(generation, positions):
    case = make_case(generation, SHAPE, torch.float64).with_resets(*positions)
    assert_close(case.run("reference"), case.run(None, closed_form_v4 if generation == "v4" else closed_form))


@pytest.mark.parametrize("positions", [(0,), (3, 6), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("generation", MATRIX_GENERATIONS)
def test_a_reset_to_a_trained_state_equals_a_new_call_that_starts_from_it(generation, positions):
    case = make_case(generation, (2, 7, 2, 3), torch.float64, trained_state=True).with_resets(*positions)

    def in_pieces(resets, backend, state, reset_state, **inputs):
        outputs = []
        for t in range(resets.shape[1]):
            if t in positions:
                state = 0 * state + reset_state
            token = {name: x[:, t : t + 1] if x.ndim == 4 else x for name, x in inputs.items()}
            y, state = case.operator(**token, state=state, backend=backend)
            outputs.append(y)
        return torch.cat(outputs, dim=1), state

    assert_close(case.run("reference"), case.run("reference", in_pieces))


@pytest.mark.parametrize("generation", MATRIX_GENERATIONS)
def test_a_trained_state_of_the_wrong_shape_or_dtype_is_refused(generation):
    case = make_case(generation, SHAPE, trained_state=True)
    for wrong in (case.inputs["state"], case.inputs["reset_state"].bfloat16()):
        with pytest.raises(ValueError, match=r"reset_state must be \[1, 3, 3\] of torch.float32"):
            case.with_inputs(reset_state=wrong).run("reference")
