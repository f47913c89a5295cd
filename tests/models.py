"""Models for tests, and the outside authorities that they are checked against."""

import contextlib
import functools
import importlib.util
import io
import os
import warnings
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from infctx.data.types import Sample
from infctx.model.rwkv import new_model
from infctx.model.spec import new_spec


def random_model(arch, n_layer=2, n_embd=16, head_size=8, vocab_size=50, seed=0, **sizes):
    """A new model has zero matrices, which would hide most of it from a test, so every tensor gets noise."""
    torch.manual_seed(seed)
    model = new_model(new_spec(arch, n_layer, n_embd, vocab_size, head_size, **sizes))
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += torch.randn_like(tensor) * (tensor.shape[-1] ** -0.5 if tensor.dim() == 2 else 0.2)
    return model


def random_sample(length, seed=0, masked=0, vocab_size=50):
    tokens = np.random.default_rng([seed, length]).integers(1, vocab_size, length)
    return Sample(seed, tokens, np.arange(length) >= masked)


def plain_loss(model, samples, l2wrap=1e-4):
    """The objective and the mean loss: each sample alone and whole, with full logits and ordinary autograd."""
    losses, penalties = [], []
    for sample in samples:
        tokens, trained = torch.tensor(sample.tokens), torch.tensor(sample.mask[1:])
        if trained.any():
            logits = model(tokens[None, :-1])[0][0].to(model.head.weight.dtype)
            losses.append(F.cross_entropy(logits, tokens[1:], reduction="none")[trained])
            penalties.append(l2wrap / 2 * logits.max(dim=1).values[trained] ** 2)
    loss = torch.cat(losses).mean()
    return loss + torch.cat(penalties).mean(), loss.item()


def take_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


def plain_gradients(model, samples):
    objective, loss = plain_loss(model, samples)
    objective.backward()
    return take_gradients(model), loss


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-300)).item()


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[name], expected[name]) for name in expected)


@functools.cache
def _rwkv_package(v7):
    """The package picks its classes from the environment when it is imported, so each kind gets its own copy."""
    spec = importlib.util.find_spec("rwkv.model")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, RWKV_V7_ON=str(int(v7))):
        spec.loader.exec_module(module)
    return module


def rwkv_package_logits(path, token_lists, state_file=None):
    """The logits [T, vocabulary] that the `rwkv` package computes from a file, for each list of tokens."""
    v7 = "blocks.0.att.r_k" in torch.load(path, weights_only=True)
    with (
        mock.patch.dict(os.environ, RWKV_JIT_ON="0", RWKV_CUDA_ON="0"),
        mock.patch("gc.collect"),  # The package calls it for each layer, which would take most of the time.
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
        torch.jit.optimized_execution(False),
    ):
        warnings.simplefilter("ignore")
        model = _rwkv_package(v7).RWKV(str(path).removesuffix(".pth"), "cpu fp32")

        def start():
            """The package keeps RWKV-7's state as a file has it, and the others' transposed."""
            if state_file is None:
                return None
            matrices = [matrix.float() if v7 else matrix.float().mT for matrix in torch.load(state_file).values()]
            shift = torch.zeros(model.args.n_embd)
            return [part.clone().contiguous() for matrix in matrices for part in (shift, matrix, shift)]

        return [model.forward([int(token) for token in tokens], start(), full_output=True)[0] for tokens in token_lists]
