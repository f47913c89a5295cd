import json
import shutil
from collections import Counter

import pytest
import yaml
from datasets import Dataset, DatasetDict

from infctx.data.datapack.config import read_datapack
from infctx.data.prepare import prepare_data
from infctx.errors import UserError

A, B = ([f"{letter}{n}$" for n in range(4)] for letter in "ab")


def build(config, skip_setup=False, **arguments):
    return prepare_data(read_datapack(config, skip_setup), **arguments)


@pytest.fixture
def config(project):
    """Two entries, each with four training rows and a test row."""
    entries = []
    for name in "ab":
        file = project.write(f"{name}.jsonl", "".join(json.dumps({"text": f"{name}{n}"}) + "\n" for n in range(5)))
        entries.append({"name": name, "source": "json", "source_data_dir": str(file)})
    return {
        "datapack": {"data_path": str(project.data_path), "mixing_mode": "concat"},
        "default": {"data_path": str(project.root / "parts"), "tokenizer": "bytes"},
        "dataset": entries,
    }


def test_entries_with_a_plain_source_are_built_and_joined(project, config):
    data = build(config, skip_setup=True)
    assert (project.show(data.train), project.show(data.test), data.tokenizer) == (A + B, ["a4$", "b4$"], "bytes")
    assert project.shown(source=None, data_path=str(project.root / "parts" / "1")) == [*B, "b4$"]
    shutil.rmtree(project.source)
    assert build(config, skip_setup=True).fingerprint == project.prepare(source=None).fingerprint == data.fingerprint


def test_shuffling_is_that_of_the_datasets_library_and_spares_the_test_rows(project, config):
    config["datapack"]["mixing_mode"] = "shuffle"
    data = build(config)
    assert project.show(data.train) == list(Dataset.from_dict({"row": A + B}).shuffle(seed=101)["row"])
    assert project.show(data.test) == ["a4$", "b4$"]


@pytest.mark.parametrize(
    ("weight", "copies"), [(0.5, [1, 1]), ("5e-1", [1, 1]), (2, [2] * 4), (1.25, [1, 1, 1, 2]), (0.001, [1])]
)
def test_a_weight_scales_the_training_rows(project, config, weight, copies):
    config["dataset"][0]["dataset_weight"] = weight
    data = build(config)
    rows = project.show(data.train)
    assert (sorted(Counter(rows[:-4]).values()), rows[-4:], len(data.test)) == (copies, B, 2)
    assert f"gave the datapack {sum(copies)} training rows, from 4" in data.describe()
    shutil.rmtree(project.data_path)
    assert project.show(build(config).train) == rows


@pytest.mark.parametrize(
    ("change", "builds", "mixes"),
    [
        (lambda config, project: config["dataset"][0].update(name="other"), 0, 0),
        (lambda config, project: config["dataset"][0].update(dataset_weight=2), 0, 1),
        (lambda config, project: config["dataset"][0].update(dataloader_swap_train_test_split=True), 0, 1),
        (lambda config, project: config["datapack"].update(mixing_mode="shuffle"), 0, 1),
        (lambda config, project: config["dataset"].pop(), 0, 1),
        (lambda config, project: config["default"].update(test_split=2), 2, 1),
        (lambda config, project: project.write("b.jsonl", '{"text": "new"}\n' * 2), 1, 1),
    ],
)
def test_only_what_changed_is_built_again(project, config, caplog, change, builds, mixes):
    build(config)
    caplog.clear()
    change(config, project)
    build(config)
    assert (caplog.text.count("Building"), caplog.text.count("Mixing")) == (builds, mixes)


def test_packed_and_unpacked_entries_mix(project, config):
    config["dataset"][1] |= {"packing_enable": True, "packing_in_sequence": True, "packing_chunksize": 6}
    train = build(config).train
    assert project.show(train) == [*A, "b0$_1$", "b2$_3$"]
    assert [sample.starts for sample in train] == [()] * 4 + [(3,)] * 2


@pytest.mark.parametrize(("mode", "is_sorted"), [("concat", True), ("shuffle", False)])
def test_sorting_survives_only_concatenation(config, caplog, mode, is_sorted):
    config["default"]["sort_by_length"], config["datapack"]["mixing_mode"] = True, mode
    assert build(config).is_sorted == is_sorted == ("sort_by_length has no effect" not in caplog.text)


def test_an_entry_that_another_program_saved_counts_by_its_content(project, config, caplog):
    config["dataset"][1] = {"data_path": str(project.root / "theirs")}
    for tokens, row in [([120, 121], "xy"), ([121, 120], "yx")]:
        rows = Dataset.from_dict({"input_ids": [[1], tokens], "attention_mask": [[1], [1, 1]]})
        DatasetDict(train=rows).save_to_disk(project.root / "theirs")
        data = build(config)
        assert project.show(data.train) == [*A, row]
    assert "dropped 1 rows with no trained token" in data.describe()
    assert "Nothing says which tokenizer made the datapack's entry 1" in caplog.text


def test_entries_need_one_tokenizer(project, config):
    message = r"entry 0 \(a\) has the tokenizer 'bytes', but its entry 1.* has 'world'"
    config["dataset"][1]["tokenizer"] = "world"
    with pytest.raises(UserError, match=message):
        build(config)
    assert not (project.root / "parts").exists()
    project.prepare(tokenizer="world", data_path=str(project.root / "built"))
    config["dataset"][1] = {"data_path": str(project.root / "built")}
    with pytest.raises(UserError, match=message):
        build(config)


def test_a_remote_datapack_stores_no_credentials(project, config):
    url, cache = f"memory://{project.root.name}", project.root / "cache"
    config["datapack"] |= {
        "data_path": url,
        "data_path_storage_options": {"secret": "hunter2"},
        "cache_dir": str(cache),
    }
    assert "hunter2" not in (build(config).directory / "infctx_manifest.json").read_text()


def test_a_read_only_call_builds_the_changed_entry_and_the_mix_elsewhere(project, config, tmp_path_factory):
    build(config)
    before, scratch = project.files(), tmp_path_factory.mktemp("scratch")
    config["dataset"][0]["dataset_length"] = 3
    assert project.show(build(config, scratch=scratch).train) == A[:2] + B
    assert project.files() == before
    assert len(list(scratch.iterdir())) == 2


def test_obsolete_keys_get_one_warning(config, caplog):
    config["datapack"] |= {"batchsize": 64, "packing_batchsize": 8}
    for entry in config["dataset"]:
        entry["preload_only"] = True
    assert [entry.options.packing_batchsize for entry in read_datapack(config).entries] == [8, 8]
    assert caplog.messages == ["These datapack keys have no effect and can be removed: batchsize, preload_only."]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(datasets=[]), "Did you mean 'dataset'"),
        (lambda config: config.update(dataset=[]), "needs a section 'dataset'"),
        (lambda config: config.update(dataset=["wiki"]), "entry 0 must be lines of"),
        (lambda config: config["datapack"].update(mixing_mode="batch"), "mixing_mode is 'batch'"),
        (lambda config: config["datapack"].update(datapath="x"), "Did you mean 'data_path'"),
        (lambda config: config["datapack"].pop("data_path"), "datapack.data_path is not set"),
        (lambda config: config["default"].pop("data_path"), r"entry 0 \(a\): data_path is not set"),
        (lambda config: config["default"].update(data_path=config["datapack"]["data_path"]), "separate directories"),
        (lambda config: config["default"].update(streaming=True), "does not work inside a datapack"),
        (lambda config: config["dataset"][1].update(dataset_weight=0), r"entry 1 \(b\): dataset_weight is 0"),
        (lambda config: config["dataset"][1].update(dataset_weight="half"), "dataset_weight is 'half'"),
        (lambda config: config["dataset"][1].update(min_token_size=99), r"entry 1 \(b\): Nothing is left"),
    ],
)
def test_mistakes_name_their_place(config, change, message):
    change(config)
    with pytest.raises(UserError, match=message):
        build(config)


@pytest.mark.parametrize(("number", "entries"), [("07", 9), ("08", 7), ("26", 2)])
def test_the_originals_datapacks_are_read(assets, number, entries):
    (file,) = (assets / "configs").glob(f"{number}-*.yaml")
    assert len(read_datapack(yaml.safe_load(file.read_text())).entries) == entries


def with_shares(project, config, *amounts):
    """The entries a and b have 300 training rows each, which are about three times as long in b."""
    for (name, longest), entry, amount in zip((("a", 20), ("b", 80)), config["dataset"], amounts, strict=True):
        rows = ({"text": f"{name}{n}" + "x" * (n * 7 % longest)} for n in range(301))
        project.write(f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        entry.update(amount, test_split=1)
    return build(config)


@pytest.mark.parametrize(
    ("a", "b", "share", "rows_of_b"),
    [
        ({"dataset_share": 0.7}, {}, 0.7, 300),
        ({"dataset_share": "5e-2"}, {"dataset_weight": 2}, 0.05, 600),
        ({"dataset_share": 0.1}, {"dataset_share": 0.9}, 0.1, 300),
    ],
)
def test_a_share_is_one_of_the_tokens(project, config, a, b, share, rows_of_b):
    config["default"]["dataset_weight"] = 1  # An entry's own share replaces it.
    data = with_shares(project, config, a, b)
    rows = project.show(data.train)
    of_a = [row for row in rows if row[0] == "a"]
    found, trained = (sum(len(r) - first for r in of_a) / sum(len(r) - first for r in rows) for first in (0, 1))
    assert found == pytest.approx(share, abs=0.001)
    assert len(rows) - len(of_a) == rows_of_b
    assert max(Counter(of_a).values()) - min(Counter(of_a).values()) <= 1
    assert f"share is {100 * found:.3g}% of the tokens, and {100 * trained:.3g}% of the trained" in data.describe()
    config["dataset"][0]["dataset_share"] = share + 0.005
    assert build(config).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"dataset_share": 20}, {}, r"entry 0 \(a\): dataset_share is 20"),
        ({"dataset_share": 0.2, "dataset_weight": 2}, {}, "both set"),
        ({"dataset_share": 1}, {}, r"nothing for its entry 1 \(b\)"),
        ({"dataset_share": 0.2}, {"dataset_share": 0.3}, "add up to 0.5"),
        ({"dataset_share": 0.99999}, {}, "would repeat"),
    ],
)
def test_shares_that_cannot_be_met(project, config, a, b, message):
    with pytest.raises(UserError, match=message):
        with_shares(project, config, a, b)


def test_each_test_row_knows_its_entry(project, config):
    config["dataset"][1]["test_split"] = 2
    data = build(config)
    assert [data.test_entries[row.row] for row in data.test] == [row[0] for row in project.show(data.test)] == [*"abb"]
    assert data.swapped().test_entries is None
    del config["dataset"][0]["name"]
    assert build(config).test_entries == project.prepare(source=None).test_entries == ["0", "b", "b"]
    config["dataset"][0]["name"] = "b"
    assert build(config).test_entries == ["0-b", "1-b", "1-b"]
