"""The WKV recurrences as matmuls over chunks of tokens, in plain PyTorch, for any device.

Inside a chunk, every token attends to the earlier ones through the decay between them; only the state that enters
each chunk is found in sequence. A reset is a decay of zero, together with a read of zero from the state before it.
A trained `reset_state` is one more state that the tokens of a chunk read, decayed since the latest reset.
After `_split`, sequences are [B, H, chunks, tokens, N].
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT, WkvInputs, log_decay

_CHUNK = 16
# Sequences go through in blocks of about this many elements, which bounds the temporaries: the largest are _CHUNK
# times that. A CPU wants them in its cache, and an accelerator wants few launches.
_CPU_BLOCK_ELEMENTS = 1 << 16
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 21

_Block = Callable[..., tuple[Tensor, Tensor]]


def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    if x.operator == "wkv7":
        return _run_in_blocks(_wkv7_block, x.pick("rwkvab"), x.state, x.resets, x.reset_state)
    # Cast before expanding, so that the gradients are summed over time in full precision.
    w, u = (t.to(x.state.dtype).expand(x.k.shape) if t.ndim <= 2 else t for t in x.pick("wu"))
    if x.operator == "wkv6":
        return _run_in_blocks(_wkv6_block, (*x.pick("rkv"), w, u), x.state, x.resets, x.reset_state)
    y, state = _run_in_blocks(_wkv4_block, [t.unsqueeze(2) for t in (x.v, x.k, w, u)], x.state.unsqueeze(2), x.resets)
    return y.squeeze(2), state.squeeze(2)


def _wkv4_block(resets: Tensor, state: Tensor, v: Tensor, k: Tensor, w: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Run WKV4 as a prefix scan over the state and the tokens. Each round doubles the span that an entry sums."""
    log_w = log_decay("wkv4", w[:, :1])
    mean, log_weight = torch.cat([state[:, :1], v], dim=1), torch.cat([state[:, 1:], k], dim=1)
    complete = F.pad(resets, (0, 0, 0, 0, 1, 0))
    for reach in (1 << power for power in range(v.shape[1].bit_length())):
        earlier = (log_weight[:, :-reach] + reach * log_w).masked_fill(complete[:, reach:], EMPTY_LOG_WEIGHT)
        joined = mean[:, reach:].lerp(mean[:, :-reach], torch.sigmoid(earlier - log_weight[:, reach:]))
        mean = torch.cat([mean[:, :reach], joined], dim=1)
        log_weight = torch.cat([log_weight[:, :reach], torch.logaddexp(earlier, log_weight[:, reach:])], dim=1)
        complete = torch.cat([complete[:, :reach], complete[:, reach:] | complete[:, :-reach]], dim=1)
    past_fraction = torch.sigmoid(log_weight[:, :-1].masked_fill(resets, EMPTY_LOG_WEIGHT) - (u + k))
    return v.lerp(mean[:, :-1], past_fraction), torch.cat([mean[:, -1:], log_weight[:, -1:]], dim=1)


def _wkv6_block(
    resets: Tensor,
    state: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    y = (r * u * k).sum(-1, keepdim=True) * v
    log_w = log_decay("wkv6", w)
    decays = _decays(log_w, resets)
    k, v = _split(k), _split(v)
    additions = v.mT @ (k * decays.to_end)
    if reset_state is not None:
        before, after = _decays_since_reset(log_w, resets)
        y = y + _join((_split(r) * before) @ reset_state[:, None].mT, w.shape[1])
        additions = additions + reset_state[:, None] * after[..., -1:, :]
    r = _split(r.masked_fill(resets, 0.0))

    entering = []
    for kept, written in _by_chunk(decays.whole, additions):
        entering.append(state)
        state = state * kept + written

    (rk,) = _attention([_earlier(r)], decays, k)
    from_past = (r * decays.before) @ torch.stack(entering, dim=2).mT + _later(rk) @ v
    return _join(from_past, w.shape[1]) + y, state


def _wkv7_block(
    resets: Tensor,
    state: Tensor,
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    log_w = log_decay("wkv7", w)
    decays = _decays(log_w, resets)
    r, k, v, masked_a, b = map(_split, (r, k, v, a.masked_fill(resets, 0.0), b))
    queries = [r, _earlier(masked_a)]
    rk, ak = _attention(queries, decays, k)
    rb, ab = _attention(queries, decays, b)
    y, z, additions = rk @ v, _later(ak) @ v, v.mT @ (k * decays.to_end)
    if reset_state is not None:
        before, after = _decays_since_reset(log_w, resets)
        y = y + (r * after) @ reset_state[:, None].mT
        z = z + (_split(a) * before) @ reset_state[:, None].mT
        additions = additions + reset_state[:, None] * after[..., -1:, :]

    # The feedback z = S a obeys z = (a * before) S^T + ak v + ab z. Substitution solves this stably, where a series
    # for the inverse diverges on repeated tokens.
    known = torch.cat([masked_a * decays.before, z], dim=-1)
    solved = torch.linalg.solve_triangular(-_later(ab), known, upper=False, unitriangular=True)

    entering, feedback = [], []
    per_chunk = _by_chunk(decays.whole, additions, b * decays.to_end, *solved.chunk(2, dim=-1))
    for kept, written, b_at_end, z_per_state, z_from_tokens in per_chunk:
        entering.append(state)
        feedback.append(z_per_state @ state.mT + z_from_tokens)
        state = state * kept + feedback[-1].mT @ b_at_end + written

    y = (r * decays.after) @ torch.stack(entering, dim=2).mT + y + rb @ torch.stack(feedback, dim=2)
    return _join(y, w.shape[1]), state


class _Decays(NamedTuple):
    """Products of the decay within each chunk."""

    before: Tensor  # from the chunk's start to just before each token
    after: Tensor  # from the chunk's start to just after each token
    to_end: Tensor  # from just after each token to the chunk's end
    whole: Tensor
    between: Tensor  # [..., t, s, N]: from just after token s to just after token t; one where s >= t


def _decays(log_w: Tensor, resets: Tensor) -> _Decays:
    # Each span is summed by itself. A difference of running sums would lose a weak decay that follows a strong one.
    log_w = _split(log_w.masked_fill(resets, -math.inf))
    position = torch.arange(log_w.shape[-2], device=log_w.device)
    in_span = position[:, None, None] > position[None, :, None]
    after = log_w.cumsum(-2).exp()
    return _Decays(
        before=_later(after, first=1.0),
        after=after,
        to_end=_earlier(log_w).flip(-2).cumsum(-2).flip(-2).exp(),
        whole=after[..., -1:, :],
        between=torch.where(in_span, log_w.unsqueeze(-2), 0.0).cumsum(-3).exp(),
    )


def _decays_since_reset(log_w: Tensor, resets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay from the chunk's latest reset to just before and after each token, or zero before any reset."""
    log_w, resets = _split(log_w), _split(resets)
    count = resets.cumsum(-2)
    same_sample = (count == count.mT).tril().to(log_w.dtype)
    after = torch.where(count > 0, (same_sample @ log_w).exp(), 0.0)
    return _later(after).masked_fill(resets, 1.0), after


def _attention(queries: list[Tensor], decays: _Decays, keys: Tensor) -> tuple[Tensor, ...]:
    """Return a score [..., t, s] for each query: how much of what token s wrote is read just after token t."""
    scores = (decays.between * keys.unsqueeze(-3)) @ torch.stack(queries, dim=-1)
    return tuple(score.tril() for score in scores.unbind(-1))


def _earlier(x: Tensor) -> Tensor:
    """Move each token one place earlier in its chunk: a read before token t is a read after token t - 1."""
    return F.pad(x[..., 1:, :], (0, 0, 0, 1))


def _later(x: Tensor, first: float = 0.0) -> Tensor:
    return F.pad(x[..., :-1, :], (0, 0, 1, 0), value=first)


def _split(x: Tensor) -> Tensor:
    """Cut [B, T, H, N] into chunks. The last is padded with zeros, which leave the state unchanged."""
    chunk = min(_CHUNK, x.shape[1])
    return F.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % chunk)).contiguous().unflatten(2, (-1, chunk))


def _join(x: Tensor, length: int) -> Tensor:
    return x.flatten(2, 3)[:, :, :length].transpose(1, 2)


def _by_chunk(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(x.unbind(2) for x in tensors), strict=True)


def _run_in_blocks(
    block: _Block, sequences: Sequence[Tensor], state: Tensor, resets: Tensor | None, reset_state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    r = sequences[0]
    if resets is None:
        resets = r.new_zeros(r.shape[:2], dtype=torch.bool)
    elements = _CPU_BLOCK_ELEMENTS if r.is_cpu else _ACCELERATOR_BLOCK_ELEMENTS
    tokens = _CHUNK * max(1, elements // (_CHUNK * r[:, 0].numel()))
    outputs, trained = [], () if reset_state is None else (reset_state,)
    for block_resets, *pieces in zip(*(x.split(tokens, 1) for x in (resets[..., None, None], *sequences)), strict=True):
        y, state = _Recomputed.apply(block, block_resets, state, *pieces, *trained)
        outputs.append(y)
    return torch.cat(outputs, dim=1).to(r.dtype), state


@contextlib.contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, which would round the state at every chunk."""
    # Unlike `get_float32_matmul_precision`, this can be read whichever of torch's two interfaces has set it.
    matmul: Any = torch.backends.cuda.matmul if device.type == "cuda" else SimpleNamespace(fp32_precision=None)
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


class _Recomputed(torch.autograd.Function):
    """Runs a block in the state's precision, saves only its inputs, and runs it again in backward.

    `torch.utils.checkpoint` would run the backward matmuls under whatever autocast is active then.
    """

    @staticmethod
    def forward(ctx: Any, block: _Block, resets: Tensor, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.block = block
        ctx.save_for_backward(resets, state, *inputs)
        with _full_precision(state.device):
            return block(resets, state, *(x.to(state.dtype) for x in inputs))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        resets, *saved = ctx.saved_tensors
        inputs = [x.detach().to(d_state.dtype).requires_grad_() for x in saved]
        with torch.enable_grad(), _full_precision(d_state.device):
            return None, None, *torch.autograd.grad(ctx.block(resets, *inputs), inputs, (d_y, d_state))
