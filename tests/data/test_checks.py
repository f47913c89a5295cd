import pytest

from infctx.config.data import DataOptions
from infctx.errors import UserError


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset_length": 1.0}, "dataset_length is 1.0"),
        ({"dataset_offset": 2.5}, "dataset_offset is 2.5"),
        ({"packing_chunksize": 0}, "packing_chunksize is 0"),
        ({"packing_batchsize": -1}, "packing_batchsize is -1"),
        ({"processing_max_batch_size": 0}, "processing_max_batch_size is 0"),
        ({"min_token_size": 9, "max_token_size": 8}, r"min_token_size \(9\) is above"),
        ({"text_rechunk_size": 1}, "text_rechunk_size is 1"),
        ({"test_split": 1.5}, "test_split is 1.5"),
        ({"test_split": float("nan")}, "test_split is nan"),
        ({"test_split": True}, "test_split is True"),
    ],
)
def test_every_group_of_options_is_validated(keys, message):
    with pytest.raises(UserError, match=message):
        DataOptions(**{"data_path": "x", **keys})


def test_preparing_needs_a_data_path(project):
    with pytest.raises(UserError, match=r"data\.data_path is not set"):
        project.prepare(data_path=None)


def test_an_id_beyond_the_vocabulary_names_the_tokenizer(project):
    project.write_texts("Hello", "Hello")
    with pytest.raises(UserError, match=r"Row 0 of the train split .* id 33155, (?s:.*)the tokenizer 'world'"):
        project.prepare(256, tokenizer="world")


@pytest.mark.parametrize(
    "keys",
    [
        {"text_rechunk_size": 64},
        {"text_rechunk_force": True, "text_rechunk_size": 0},
        {"world_add_endoftext_token": False},
        {"packing_chunksize": 64},
        {"packing_enable": True, "text_rechunk_force": True},
        {"sort_asc": False},
        {"sort_by_length": True, "packing_enable": True},
        {"reverse_train_dataset_before_save": True},
        {"disable_prompt_completion_mask": True, "source": "text", "source_dataset_params": {"sample_by": "line"}},
    ],
    ids=str,
)
def test_a_key_with_nothing_to_do_warns(project, caplog, keys):
    project.prepare(source_data_dir=str(project.write_texts("a", "b")), **keys)
    assert f"data.{next(iter(keys))} has no effect" in caplog.text
