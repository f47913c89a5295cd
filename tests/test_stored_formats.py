"""Files of every format version that infctx has written still open, and mean what they meant."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from datasets import load_from_disk

import infctx
from infctx.cli import main
from infctx.config.data import DataOptions
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.prepare import prepare_data
from infctx.data.store.directory import MANIFEST_FILE
from infctx.tokenizer import load_tokenizer
from infctx.weights.adapters import TENSOR_FILE
from infctx.weights.metadata import read_metadata
from infctx.weights.read import CHECKPOINT_KEY, read_checkpoint
from tests.project import ROOT
from tests.write_stored_formats import EXPORTS, LAST_STEP, PROMPT, SAVED_STEP, STORED, TINY, VERSIONS, set_up

# JSON_VERSION is printed, and never read back.
CONSTANTS = [
    "ADAPTER_VERSION",
    "CHECKPOINT_VERSION",
    "EXPORT_VERSION",
    "FORMAT_VERSION",
    "JSON_VERSION",
    "METADATA_VERSION",
]


def examples(name):
    return sorted(folder.name for folder in STORED.glob(f"{name}-*"))


CHECKPOINTS = [(path.parent.name, path.stem) for path in sorted(STORED.glob("checkpoint-*/*.ckpt"))]


@pytest.fixture
def expected(example, project):
    """Copies the example into the working directory, and gives what was recorded with it."""
    set_up(project)
    if (STORED / example / "data").exists():
        shutil.rmtree("data")
    shutil.copytree(STORED / example, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def version_of(example):
    return int(example.rpartition("-")[2])


def assert_logits(expected, model, **arguments):
    logits, _ = infctx.load_model(model, wkv_backend="reference", **arguments)(torch.tensor([PROMPT]))
    torch.testing.assert_close(logits[0, -1], torch.tensor(expected), rtol=0, atol=1e-4)


def assert_differs_from_the_base(expected):
    with pytest.raises(AssertionError):
        assert_logits(expected, "model.pth")


@pytest.mark.parametrize("name", VERSIONS)
def test_every_format_version_has_an_example(name):
    assert sorted(map(version_of, examples(name))) == list(range(1, VERSIONS[name] + 1)), (
        "Users' files of every version must keep opening. Keep the old examples, and add the new version's with: "
        "python -m tests.write_stored_formats"
    )


def test_every_versioned_format_is_known_here():
    found = sorted(
        constant
        for file in (ROOT / "infctx").rglob("*.py")
        for constant in re.findall(r"(?m)^((?!_)\w*VERSION)(?:: int)? = \d+$", file.read_text(encoding="utf-8"))
    )
    assert found == CONSTANTS, "A stored format needs an example in write_stored_formats.py, and a test here."


@pytest.mark.parametrize(("example", "kind"), CHECKPOINTS)
def test_a_checkpoint_exports(example, kind, expected):
    assert read_checkpoint(Path(f"{kind}.ckpt"))[CHECKPOINT_KEY]["format_version"] == version_of(example)
    main(["export", f"{kind}.ckpt", "exported.pth", "fp32", "--base=model.pth"])
    assert_logits(expected[kind]["saved"], "exported.pth")
    assert_differs_from_the_base(expected[kind]["saved"])


@pytest.mark.parametrize(
    ("example", "kind"),
    [one if one[1] == "file" else pytest.param(*one, marks=pytest.mark.slow) for one in CHECKPOINTS],
)
def test_a_checkpoint_resumes_to_where_its_unbroken_run_ended(kind, expected, project, capsys):
    project.fit(f"--ckpt_path={kind}.ckpt", *expected[kind]["flags"])
    assert project.logged("global_step") == list(range(SAVED_STEP, LAST_STEP))
    assert not re.search("has changed|NOT used|without its state", capsys.readouterr().err)
    assert_logits(expected[kind]["finished"], project.last_checkpoint)


@pytest.mark.parametrize("example", examples("adapter"))
def test_an_adapter_merges_into_its_model(example, expected):
    with safetensors.safe_open(f"adapter/{TENSOR_FILE}", "pt") as file:
        assert json.loads(file.metadata()["infctx"])["format_version"] == version_of(example)
    main(["export", "adapter", "merged.pth", "fp32", "--base=model.pth"])
    assert_logits(expected, "merged.pth")
    assert_differs_from_the_base(expected)


@pytest.mark.parametrize("example", examples("state"))
def test_a_model_starts_from_a_state_file(expected):
    assert_logits(expected, "model.pth", state="state.pth")
    assert_differs_from_the_base(expected)


@pytest.mark.parametrize("example", examples("data"))
def test_a_data_set_gives_its_rows(example, expected):
    assert json.loads(Path("data", MANIFEST_FILE).read_text())["format_version"] == version_of(example)
    data = prepare_data(DataOptions(data_path="data"), vocab_size=256)
    assert (data.tokenizer, bool(data.fingerprint)) == ("bytes", True)
    for name, rows in expected.items():
        split, saved = getattr(data, name), load_from_disk("data")[name]
        samples = [split[index] for index in range(len(split))]
        assert [{"tokens": one.tokens.tolist(), "trained": one.mask.tolist()} for one in samples] == rows
        assert [{"tokens": row["input_ids"], "trained": row["attention_mask"]} for row in saved] == rows


@pytest.mark.parametrize("example", examples("export"))
@pytest.mark.parametrize(("kind", "name"), EXPORTS.items())
def test_an_export_loads_and_gives_way_to_a_new_one(kind, name, expected, project):
    assert_logits(expected, name)
    project.use_model("v4", **TINY, seed=1)
    main(["export", "model.pth", name, "fp32", f"--format={kind}"])
    with pytest.raises(AssertionError):
        assert_logits(expected, name)


@pytest.mark.parametrize("example", examples("usage"))
@pytest.mark.parametrize("name", ["chat.ckpt", "chat.pth"])
def test_a_model_is_prompted_as_it_was_trained(name, expected):
    usage = read_metadata(name)
    tokenizer = load_tokenizer(usage.tokenizer, **usage.tokenizer_settings)
    prompt = Template.from_json(usage.template).prompt_tokens([Turn.of("user", expected["message"])], tokenizer)
    assert prompt == list(expected["prompt"].encode())
