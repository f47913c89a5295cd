import errno
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import infctx
from infctx import UserError
from infctx.model.building import empty_model
from infctx.model.spec import ARCHITECTURES
from infctx.weights.export.checkpoint import export
from infctx.weights.lazy import LazyTensor
from infctx.weights.write import save_model
from tests.models import random_model


def saved(tmp_path, content, name="model.pth"):
    torch.save(content, tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("n_layer", [1, 3])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_size_comes_from_the_file(tmp_path, arch, n_layer):
    model = random_model(arch, n_layer, n_embd=48, head_size=12, vocab_size=77, dim_ffn=100)
    loaded = infctx.load_model(saved(tmp_path, model.state_dict()))
    assert loaded.spec == model.spec
    assert not loaded.training
    tokens = torch.randint(77, (2, 9))
    assert torch.equal(loaded(tokens)[0], model(tokens)[0])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_tensor_is_ignored_or_made_up(arch):
    weights = random_model(arch).state_dict()
    with pytest.raises(UserError, match=r"no place.*head_q.weight"):
        empty_model(weights | {"head_q.weight": torch.zeros(2)})
    for missing in weights:
        with pytest.raises(UserError):
            empty_model({key: tensor for key, tensor in weights.items() if key != missing})


@pytest.mark.parametrize("unused_kept", [True, False])
def test_an_export_has_the_keys_of_its_source(tmp_path, unused_kept):
    unused = {f"blocks.0.att.v{index}" for index in range(3)}
    weights = {key: value for key, value in random_model("v7").state_dict().items() if unused_kept or key not in unused}
    exported = torch.load(export(saved(tmp_path, weights), dtype="fp32"), weights_only=True)
    assert exported.keys() == weights.keys()
    assert all(torch.equal(exported[key], weights[key]) for key in weights)


def test_wrapped_squeezed_and_old_format_files_load(tmp_path):
    weights = random_model("v5.2").state_dict()
    wrapped = {"state_dict": {f"_forward_module.{key}": tensor.squeeze().half() for key, tensor in weights.items()}}
    torch.save(wrapped, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    loaded = infctx.load_model(tmp_path / "old.ckpt").state_dict()
    assert all(torch.equal(loaded[key], weights[key].half().float()) for key in weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.0.att.time_stamp": torch.zeros(2)}, "no place.*blocks.0.att.time_stamp"),
        ({"blocks.1.ln2.bias": None}, "missing.*blocks.1.ln2.bias"),
        ({"blocks.1.att.w1": torch.zeros(16, 5)}, r"blocks.1.att.w1.*\(16, 5\).*\(16, 32\)"),
        ({"head.weight": torch.full((50, 16), torch.nan)}, "head.weight.*NaN"),
        ({"head.weight": torch.zeros(50, 16, dtype=torch.uint8)}, "quantized"),
        ({"blocks.0.att.r_k": torch.zeros(4, 4)}, "head size is 4"),
        ({"blocks.0.ffn.s_emb.weight": torch.zeros(2)}, "RWKV-7a"),
        ({"blocks.0.ffn.s_emb.weight": torch.zeros(2), "blocks.0.qkv.qq.weight": torch.zeros(2)}, "RWKV-7b"),
        ({"emb.weight": None}, "not an RWKV model"),
        ({"note": "hello"}, "not an RWKV model.*'note'"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, change, message):
    weights = {key: value for key, value in (random_model("v7").state_dict() | change).items() if value is not None}
    with pytest.raises(UserError, match=f"model.pth.*{message}"):
        infctx.load_model(saved(tmp_path, weights))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file(tmp_path, share):
    path = saved(tmp_path, random_model("v7").state_dict())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match="truncated or damaged"):
        infctx.load_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"<!doctype html>", "web page"),
        (b"Once upon a time", "not a PyTorch file"),
    ],
)
def test_a_file_of_another_kind(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(UserError, match=message):
        infctx.load_model(tmp_path / "model.pth")


def test_a_missing_file_suggests_its_neighbor(tmp_path):
    saved(tmp_path, {}, "rwkv-init.pth")
    with pytest.raises(UserError, match=r"does not exist. Did you mean .*rwkv-init.pth"):
        infctx.load_model(tmp_path / "rwkv-int.pth")


def test_a_dangling_link_is_named_and_never_suggested(tmp_path):
    (tmp_path / "model.pth").symlink_to("gone.pth")
    with pytest.raises(UserError, match=r"is a link to 'gone.pth', which does not exist"):
        infctx.load_model(tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"does not exist.$"):
        infctx.load_model(tmp_path / "modl.pth")


def test_code_in_a_file_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match="could run code"):
        infctx.load_model(saved(tmp_path, {"emb.weight": MakesFolder()}))
    assert not (tmp_path / "made").exists()


def test_a_newer_checkpoint_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="Upgrade infctx"):
        infctx.load_model(saved(tmp_path, {"infctx": {"format_version": 99}}))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure):
    def write_half(content, file):
        file.write(b"PK half")
        raise failure

    (tmp_path / "out.pth").write_bytes(b"old")
    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(UserError if isinstance(failure, OSError) else KeyboardInterrupt):
        save_model(random_model("v7"), tmp_path / "out.pth", torch.float32)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.pth": b"old"}


def test_an_export_never_replaces_its_source(tmp_path):
    path = saved(tmp_path, random_model("v7").state_dict())
    with pytest.raises(UserError, match="could replace"):
        export(path, path)


class Payload:
    def __reduce__(self):
        return shutil.rmtree, ("victim",)


def test_a_deepspeed_directory_is_read_without_running_its_code(tmp_path, monkeypatch):
    """In the layout of DeepSpeed 0.12's stage 2, which RWKV-infctx-trainer used, with one frozen tensor."""
    monkeypatch.chdir(tmp_path)
    weights = {f"_forward_module.{key}": tensor for key, tensor in random_model("v5.2").state_dict().items()}
    shapes = {key: tensor.shape for key, tensor in weights.items() if "emb" not in key}
    folder = tmp_path / "last.ckpt/checkpoint"
    for made in (folder, tmp_path / "victim"):
        made.mkdir(parents=True)
    (folder.parent / "latest").write_text("checkpoint")
    rounded = {key: tensor.bfloat16() for key, tensor in weights.items()}
    account = {"module": rounded, "param_shapes": [shapes], "dp_world_size": 3, "hyper_parameters": Payload()}
    torch.save(account, folder / "mp_rank_00_model_states.pt")
    for rank, part in enumerate(torch.cat([weights[key].flatten() for key in shapes]).chunk(3)):
        shard = {"single_partition_of_fp32_groups": [part.clone()], "base_optimizer_state": {"state": {}}}
        file = folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": shard | {"loss_scaler": Payload()}}, file)
    for key, tensor in infctx.load_model("last.ckpt").state_dict().items():
        assert torch.equal(tensor, (rounded if "emb" in key else weights)[f"_forward_module.{key}"].float())
    assert (tmp_path / "victim").exists()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.data())
@settings(derandomize=True, deadline=None)
def test_any_span_of_a_tensor_in_pieces(sizes, data):
    whole = torch.arange(sum(sizes))
    start = data.draw(st.integers(0, len(whole)))
    count = data.draw(st.integers(0, len(whole) - start))
    stored = LazyTensor(whole.shape, whole.split(sizes))
    assert torch.equal(stored.cut(start, [count]).read(), whole[start : start + count])
    with pytest.raises(ValueError, match="missing"):
        stored.cut(start, [len(whole) - start + 1])
