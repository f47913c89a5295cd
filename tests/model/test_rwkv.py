import math
import re

import pytest
import torch

import infctx
from infctx.model.rwkv import new_model
from infctx.model.spec import ARCHITECTURES, new_spec
from infctx.model.state import state_tensors
from infctx.weights.write import save_model
from tests.bptt.test_sweep import swept
from tests.models import random_model, random_sample, relative_error, rwkv_package_logits, worst_error

TEXT = list(b"First Citizen:\nBefore we proceed any further, hear me speak. aaaaaaaaaaaaaaaaaaaaaaaa!")


def logits_in_pieces(model, tokens, sizes):
    state, pieces = None, []
    for piece in torch.tensor([tokens]).tensor_split(sizes, dim=1):
        logits, state = model(piece, state)
        pieces.append(logits[0])
    return torch.cat(pieces)


def assert_matches_package(path, tokens, backend="auto", package_path=None):
    (expected,) = rwkv_package_logits(package_path or path, [tokens])
    model = infctx.load_model(path, wkv_backend=backend)
    with torch.no_grad():
        for cuts in ([], [1, 2, 19, 20]):
            logits = logits_in_pieces(model, tokens, cuts)
            assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("name", ["v4", "v5.0", "v5.2", "v6", "v7"])
def test_trained_models_match_the_rwkv_package(assets, tmp_path, name, backend):
    # The package normalizes the embedding in the file's dtype. Even in fp32 mode, a bf16 file costs it 1e-3 there.
    path, widened = assets / "models" / f"{name}.pth", tmp_path / "fp32.pth"
    torch.save({key: tensor.float() for key, tensor in torch.load(path).items()}, widened)
    assert_matches_package(path, TEXT, backend, widened)


@pytest.mark.parametrize(("head_size", "n_embd"), [(8, 32), (24, 48), (64, 128), (128, 256)])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_random_models_match_the_rwkv_package(tmp_path, arch, head_size, n_embd):
    model = random_model(arch, 3, n_embd, head_size, vocab_size=256, dim_ffn=72)
    save_model(model, tmp_path / "model.pth", torch.float32)
    assert_matches_package(tmp_path / "model.pth", TEXT)


@pytest.mark.parametrize("arch", ["v5.0", "v5.1"])
def test_early_rwkv5_with_the_other_form_of_bonus(tmp_path, arch):
    swapped = {"time_first": "time_faaaa", "time_faaaa": "time_first"}
    weights = random_model(arch, vocab_size=256).state_dict()
    renamed = {".".join(swapped.get(part, part) for part in key.split(".")): value for key, value in weights.items()}
    torch.save(renamed, tmp_path / "model.pth")
    assert_matches_package(tmp_path / "model.pth", TEXT)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_rwkv4_matches_transformers_in_loss_and_gradients(backend):
    from transformers import RwkvConfig, RwkvForCausalLM

    def their_name(name):
        for ours, theirs in {
            "emb.": "embeddings.",
            "ln0": "pre_ln",
            ".att.": ".attention.",
            ".ffn.": ".feed_forward.",
        }.items():
            name = name.replace(ours, theirs)
        for word in ("key", "value", "receptance"):
            name = re.sub(f"time_mix_{word[0]}$", f"time_mix_{word}", name)
        return name if name == "head.weight" else f"rwkv.{name}"

    model, sample = random_model("v4", n_layer=3, n_embd=32), random_sample(70)
    theirs = RwkvForCausalLM(RwkvConfig(vocab_size=50, hidden_size=32, num_hidden_layers=3, rescale_every=0)).train()
    theirs.load_state_dict({their_name(name): tensor for name, tensor in model.state_dict().items()})
    tokens = torch.tensor(sample.tokens)[None]
    output = theirs(tokens, labels=tokens, use_cache=False)
    (output.loss + 0.5e-4 * output.logits[0, :-1].max(dim=1).values.square().mean()).backward()

    model.wkv_backend = backend
    gradients, loss = swept(model, [sample])
    assert loss == pytest.approx(output.loss.item(), rel=1e-5)
    assert worst_error(gradients, {name: theirs.get_parameter(their_name(name)).grad for name in gradients}) < 1e-4


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_reset_forgets_everything_before_it(arch):
    model = random_model(arch).double()
    tokens = torch.randint(50, (2, 20))
    resets = torch.zeros(2, 20, dtype=torch.bool)
    resets[0, 7] = resets[1, 0] = True
    _, earlier = model(torch.randint(50, (2, 5)))
    logits, _ = model(tokens, earlier, resets)
    assert relative_error(logits[0, 7:], model(tokens[:1, 7:])[0][0]) < 1e-12
    assert relative_error(logits[1], model(tokens[1:])[0][0]) < 1e-12
    assert relative_error(logits[0, :7], model(tokens[:1, :7])[0][0]) > 1e-2


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("autocast", [True, False])
def test_the_state_is_fp32_and_holds_no_activations_under_bf16(arch, autocast):
    model = random_model(arch)
    tokens = torch.randint(50, (1, 40))
    expected, _ = model(tokens)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits, state = (model if autocast else model.bfloat16())(tokens)
    assert relative_error(logits, expected) < 0.1
    for tensor in state_tensors(state):
        assert tensor.dtype == torch.float32
        assert tensor.untyped_storage().nbytes() == 4 * tensor.numel()


def test_tokens_without_a_batch_axis_are_refused():
    with pytest.raises(ValueError, match=r"\[batch, time\]"):
        random_model("v7")(torch.tensor([1, 2, 3]))


def singular_values(matrix):
    values = torch.linalg.svdvals(matrix.detach())
    return pytest.approx([values.min().item(), values.max().item()], rel=1e-4)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_initial_weights_that_all_generations_share(arch):
    weights = new_model(new_spec(arch, 4, 128, 512)).state_dict()
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert 0.9e-4 < weights["emb.weight"].abs().max() <= 1e-4
    assert singular_values(weights["head.weight"]) == [1.0, 1.0]  # 0.5 x sqrt(512 / 128)
    assert not weights["blocks.1.att.output.weight"].any()
    assert not weights["blocks.1.ffn.value.weight"].any()
    assert singular_values(weights["blocks.1.att.value.weight"]) == [1.0, 1.0]
    gain = {"v4": 2, "v5.0": 2, "v5.1": 3.5**0.5}.get(arch, 1)
    assert singular_values(weights["blocks.1.ffn.key.weight"]) == [gain, gain]


def initial_values(arch, keys, channel):
    weights = new_model(new_spec(arch, 4, 128, 512, head_size=32)).state_dict()
    return {key: weights[f"blocks.1.{key}"].flatten()[channel].item() for key in keys}


@pytest.mark.parametrize(
    ("arch", "channel", "expected"),
    [
        ("v4", 70, {"att.time_decay": -5 + 8 * (70 / 127) ** (0.7 + 1.3 / 3), "att.time_first": math.log(0.3) + 0.5}),
        ("v4", 70, {"att.key.weight": 0, "att.receptance.weight": 0, "att.time_mix_r": (70 / 128) ** 0.375}),
        ("v5.0", 2, {"att.time_decay": -6 + 5 * (2 / 3) ** (0.7 + 1.3 / 3), "att.time_first": -3}),
        ("v5.1", 2, {"att.time_faaaa": 1 / 9, "att.time_mix_g": (2 / 128) ** 0.375}),
        ("v6", 70, {"att.time_maa_v": 0.9 - (70 / 128) ** 0.75, "att.time_maa_g": 1 - (70 / 128) ** 0.375}),
        (
            "v6",
            70,
            {"att.time_faaaa": 57 / 381 + 0.1, "att.time_maa_w1": 0, "ffn.time_maa_k": 1 - (70 / 128) ** 0.75**3},
        ),
    ],
)
def test_initial_weights_of_the_other_generations(arch, channel, expected):
    assert initial_values(arch, expected, channel) == pytest.approx(expected)


def test_initial_weights_of_v5():
    weights = new_model(new_spec("v5", 4, 128, 512)).state_dict()
    depth, channel = 1 / 3, 70
    expected = {
        "att.time_mix_k": (channel / 128) ** 0.75,
        "att.time_mix_v": (channel / 128) ** 0.75 + 0.3 * depth,
        "att.time_mix_g": (channel / 128) ** 0.375,
        "att.time_decay": -6 + 5 * (channel / 127) ** (0.7 + 1.3 * depth),
        "att.time_faaaa": depth * (1 - channel / 127) + 0.1,
        "att.ln_x.weight": 0.5**0.7,
        "ffn.time_mix_r": (channel / 128) ** 0.75,
    }
    assert {key: weights[f"blocks.1.{key}"].flatten()[channel].item() for key in expected} == pytest.approx(expected)
    assert weights["blocks.1.ffn.key.weight"].shape == (448, 128)
    assert singular_values(weights["blocks.1.att.gate.weight"]) == [0.1, 0.1]


def test_initial_weights_of_v7():
    weights = new_model(new_spec("v7", 4, 128, 512)).state_dict()
    channel = 70
    zigzag, slope = -((25.5 / 31.5) ** 2), channel / 127 - 0.5
    expected = {
        "att.x_r": 1 - (channel / 128) ** (0.2 * 0.75),
        "att.x_v": 1 - (channel / 128) ** (0.7 * 0.75),
        "att.x_a": 1 - (channel / 128) ** (0.9 * 0.75),
        "att.w0": -6 + 6 * (channel / 127) ** (1 + math.pow(1 / 3, 0.3)) + 0.5 + 2.5 * zigzag,
        "att.a0": -0.19 + 0.3 * zigzag + 0.4 * slope,
        "att.v0": 0.73 - 0.4 * slope,
        "att.k_k": 0.71 - 0.1 * slope,
        "att.k_a": 1.02,
        "att.r_k": -0.04,
        "att.w1": 0,
        "ffn.x_k": 1 - (channel / 128) ** (0.75**4),
    }
    assert {key: weights[f"blocks.1.{key}"].flatten()[channel].item() for key in expected} == pytest.approx(expected)
    assert singular_values(weights["blocks.1.att.g2"]) == [0.1, 0.1]
    assert singular_values(weights["blocks.1.att.key.weight"]) == [0.1, 0.1]
    assert new_spec("v7", 24, 2048, 65536).ranks == {"w": 128, "a": 128, "v": 64, "g": 224}


def test_a_16_bit_model_hands_its_own_dtype_to_another_head():
    model, head = random_model("v7").bfloat16(), torch.nn.Linear(16, 1).bfloat16()
    assert model(torch.ones(1, 3, dtype=torch.int64), head_fn=head)[0].dtype == torch.bfloat16
