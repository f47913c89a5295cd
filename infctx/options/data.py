"""The keys under `data:`."""

from dataclasses import dataclass
from typing import Any

from infctx.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Where the data comes from and where it is kept."""

    data_path: str | None = None
    """The folder that holds the tokenized data set. Required. With a source, it is built here, and built again
    whenever the files, the tokenizer or the settings change. Give it a folder of its own."""

    source: str | None = None
    """The kind of files to build from: text, json (one array, or one object per line) or csv.
    With null, nothing is built and data_path must already hold a data set."""

    source_data_dir: str | None = None
    """The file to read, or a folder to search, subfolders included, for files of the source's kind."""

    source_dataset_params: dict[str, Any] | None = None
    """Details of how to read the files. {sample_by: line} makes each line of a text file a document, where the
    default is one document per file. {delimiter: ";"} sets the separator of a CSV file.
    {data_files: "**/*.py"} picks the files in source_data_dir by a pattern instead of by their extension."""

    skip_datapath_setup: bool = False
    """Use data_path as it is, without looking at the source files. Later changes to them, or to the settings that
    shape the data, then have no effect."""

    def __post_init__(self) -> None:
        if not self.data_path:
            raise UserError(
                "data.data_path is not set. Name the folder for the tokenized data set, such as `data_path: datapath`."
            )
        if "://" in str(self.data_path):
            raise UserError("data.data_path is a URL, and remote storage is not supported yet. Name a local folder.")


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """How text becomes tokens, the numbers that a model reads."""

    tokenizer: str | None = None
    """neox, world, bytes, or a Hugging Face name, folder or tokenizer.json. It must be the one that the model was
    trained with. With null, the size of the model's vocabulary decides, and without a model it is neox."""

    add_end_token: bool = True
    """End each document with the tokenizer's end token, so that the model learns when to stop.
    With false, rechunking joins documents with nothing between them."""

    world_add_endoftext_token: bool = True
    """With the world tokenizer, read <|endoftext|> in your text as the end token rather than as ordinary text."""


@dataclass(frozen=True, kw_only=True)
class FormatOptions:
    """Which parts of a JSON or CSV row are trained."""

    custom_text_key: str | None = None
    """Train on this column, such as code or body, and leave the others out.
    With null, a row needs either the columns prompt and completion or the column text."""

    disable_prompt_completion_mask: bool = False
    """Teach the model to write the prompts too. By default it reads the prompt and learns only the completion."""


@dataclass(frozen=True, kw_only=True)
class ShapingOptions:
    """The length of the samples."""

    min_token_size: int = -1
    """Drop rows with fewer tokens than this, counting the end token; -1 sets no limit.
    With source: text the limit applies to the chunks, otherwise to the rows before any rechunking."""

    max_token_size: int = -1
    """Drop rows with more tokens than this; -1 sets no limit. It is applied like min_token_size.
    A row that is too long is left out whole, never shortened."""

    text_rechunk_size: int = 2048
    """Rechunking joins all documents and cuts them into samples of this many tokens; the last may be shorter.
    It sets how far back the model learns to look, and may exceed model.ctx_len. 0 keeps each document whole."""

    text_rechunk_auto: bool = True
    """Rechunk when the source is text."""

    text_rechunk_force: bool = False
    """Rechunk whatever the source is. A cut may then fall between a prompt and its completion."""

    def __post_init__(self) -> None:
        if 0 < self.max_token_size < self.min_token_size:
            raise UserError(
                f"data.min_token_size ({self.min_token_size}) is above data.max_token_size ({self.max_token_size}), "
                "so no row could be kept. Change one of them; -1 sets no limit."
            )
        if self.text_rechunk_size == 1:
            raise UserError(
                "data.text_rechunk_size is 1, but a sample needs one token to read and one to predict. "
                "Use a size such as 2048, or 0 to keep each document whole."
            )


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """The rows held out for validation, and the order of the rest."""

    test_split: int | float = 0.01
    """How many rows to keep out of training, to measure the model on text that it has not seen: a fraction such as
    0.01 (rounded up) or a whole number of rows. At least one row is always held out."""

    test_split_shuffle: bool = False
    """Shuffle the rows once, the same way every time, before the test rows are taken.
    With false, the test rows are the last ones."""

    dataloader_shuffle_training: bool = True
    """Train on the rows in a new order each epoch, drawn from the seed. With false, they come in the saved order."""

    def __post_init__(self) -> None:
        if isinstance(self.test_split, bool) or not (isinstance(self.test_split, int) or -1 <= self.test_split <= 1):
            raise UserError(
                f"data.test_split is {self.test_split!r}. Give a fraction such as 0.01, "
                "or a number of rows without a decimal point, such as 100."
            )


@dataclass(frozen=True, kw_only=True)
class DataOptions(SourceOptions, TokenOptions, FormatOptions, ShapingOptions, SplitOptions):
    """The data to train on."""

    def __post_init__(self) -> None:
        for group in DataOptions.__bases__:
            if check := getattr(group, "__post_init__", None):
                check(self)

    @property
    def chunk_size(self) -> int | None:
        """The length that documents are rechunked to, or None if they stay whole."""
        wanted = self.text_rechunk_force or (self.source == "text" and self.text_rechunk_auto)
        return self.text_rechunk_size if wanted and self.text_rechunk_size > 0 else None


# The remaining data keys of RWKV-infctx-trainer, each with the default at which it does nothing.
NOT_YET_SUPPORTED: dict[str, object] = {
    "data_path_storage_options": None,
    "datapack_config_path": None,
    "autoTokenizer": None,
    "sort_by_length": False,
    "sort_asc": True,
    "dataset_offset": -1,
    "dataset_length": -1,
    "multi_column_keys": None,
    "multi_column_prefix": None,
    "multi_column_suffix": None,
    "multi_column_train_mask": None,
    "multi_column_separator": None,
    "conversation_format": None,
    "conversation_key": None,
    "conversation_end_of_conversation": None,
    "conversation_input_key_prefix_map": None,
    "conversation_input_key_mask": None,
    "conversation_input_key_map": None,
    "conversation_sender_key": None,
    "conversation_sender_value_map": None,
    "conversation_sender_mask": None,
    "conversation_sender_suffix": None,
    "data_prefix_skip_mask": 0,
    "packing_enable": False,
    "packing_batchsize": 20160,
    "packing_chunksize": 4096,
    "packing_min_ctx_len": -1,
    "packing_in_sequence": False,
    "reverse_train_dataset_before_save": False,
    "processing_max_batch_size": 100000,
    "dataloader_prefetch_factor": 4,
    "dataloader_pin_memory": True,
    "dataloader_swap_train_test_split": False,
}
