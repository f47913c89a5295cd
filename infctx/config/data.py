"""The keys under `data:`."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

from infctx.config.data_format import ChatOptions, ConversationOptions, FormatOptions, MultiColumnOptions, TokenOptions
from infctx.config.preference import PreferenceRowOptions
from infctx.config.schema import NonNegativeInt, PositiveInt, check_groups
from infctx.errors import UserError

_FILE_KINDS = ("text", "json", "csv", "tsv", "parquet", "binidx")
_NOT_FOR_PREFERENCES = {
    "streaming": "The rows must be prepared, so that validation shares no prompt with them. Set data.data_path instead",
    "datapack_config_path": "To use several files, put them in one directory and name that in data.source_data_dir",
    "packing_enable": "Remove it. For steps of equal size, set trainer.target_batch_tokens",
    "text_rechunk_force": "It would cut the answers apart. Remove it",
    "data_prefix_skip_mask": "Only the answers are trained, and all of each. Remove it",
    "disable_prompt_completion_mask": "Only the answers are trained. Remove it",
}


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Where the data comes from."""

    source: str | None = None
    """What to build the dataset from: a file type (text, json, csv, tsv, parquet or binidx), with the files in
    source_data_dir; the name of a Hugging Face dataset, such as openai/gsm8k; or a directory that holds one, as
    downloaded or as saved by save_to_disk. With null, nothing is built and data_path must already hold a dataset."""

    source_data_dir: str | None = None
    """The file to read, or a directory to search, subdirectories included, for files of the source's type. They may be
    compressed (gz, bz2, xz, zst or zip). A file such as test.jsonl beside train.jsonl is held out for validation. For a
    Hugging Face dataset, this is the subdirectory to read."""

    source_dataset_params: dict[str, Any] | None = None
    """Options for reading the source. {sample_by: line} makes each line of a text file a document, not each file.
    {delimiter: ";"} sets a CSV file's separator. {data_files: "**/*.py"} picks files by a pattern, not by extension.
    For a Hugging Face dataset, these are arguments of load_dataset, such as {name: main} to choose a subset."""

    source_dataset_split: str = "train"
    """The split of a Hugging Face dataset to train on. A range of its rows may follow the name, as in train[:1000].
    With all, no split or file is held out for its name."""

    source_validation_split: str | None = None
    """The split of a Hugging Face dataset to validate on, which is never trained on. By default it is the split named
    validation, or else test; without either, test_split holds out some rows."""

    validation_data_dir: str | None = None
    """A file or directory, of the same type as the source, with the rows to validate on. They are never trained on, and
    replace the rows that test_split would hold out."""

    cache_dir: str | None = None
    """The directory in which Hugging Face datasets are kept once downloaded. The default is Hugging Face's own,
    usually ~/.cache/huggingface. Set it if that disk is small."""

    def __post_init__(self) -> None:
        kind = str(self.source).lower()
        # A dataset in a directory called JSON stays that dataset.
        if kind in _FILE_KINDS and not os.path.isdir(f"{self.source}/{self.source_data_dir or ''}"):
            object.__setattr__(self, "source", kind)


@dataclass(frozen=True, kw_only=True)
class ShapingOptions:
    """Which rows become samples, how long these are, and the order in which they are saved."""

    dataset_offset: int | float = -1
    """Skip this many rows at the start of the source, or a fraction of them, such as 0.5 for the first half. -1 skips
    none. With source: text, a row is a whole file. Use it to continue with rows that an earlier run did not see."""

    dataset_length: int | float = -1
    """Use at most this many rows of the source, from dataset_offset on, or a fraction of all its rows, such as 0.1. -1
    uses all that are left. The rows that test_split holds out are among them. Try 1000 for a quick trial."""

    min_token_size: int = -1
    """Drop rows with fewer tokens than this, counting the end token; -1 sets no limit. With source: text the limit
    applies to the chunks, otherwise to the rows before any rechunking. Try 16 to drop fragments."""

    max_token_size: int = -1
    """Drop rows with more tokens than this; -1 sets no limit. It is applied like min_token_size. A row that is too long
    is left out whole, never shortened. Long rows cost time but hardly any memory, so set it only to drop outliers."""

    text_rechunk_size: int = 2048
    """Rechunking joins all documents and cuts them into samples of this many tokens; the last may be shorter. It sets
    how far back the model learns to look, and may exceed model.ctx_len. 0 keeps each document whole. Raise it to the
    longest text that the model is to handle; a step then holds more tokens, and takes longer."""

    text_rechunk_join: bool = True
    """With false, rechunking cuts each document by itself, so that no sample holds parts of two, and a document's last
    sample is shorter. Turn it off to teach a long context on books; steps then vary in length."""

    text_rechunk_auto: bool = True
    """Rechunk when the source is text. Turn it off if each file must be one sample; steps then vary in length."""

    text_rechunk_force: bool = False
    """Rechunk whatever the source is. Turn it on to pre-train on JSON or Parquet documents, so that every step holds
    the same number of tokens. Do not use it for prompts: a cut may fall between a prompt and its completion."""

    data_prefix_skip_mask: int = 0
    """Exclude this many tokens from the loss at the start of each document, and of each rechunked sample. The model
    still reads them. Leave it at 0 unless documents open with a header that is not worth learning."""

    sort_by_length: bool = False
    """Train on the rows in order of length, the same in every epoch, instead of shuffling them. It saves little, as
    nothing is padded, and the model ends up favoring the last rows; use it only for a curriculum by length."""

    sort_asc: bool = True
    """With sort_by_length, start with the shortest rows. With false, start with the longest."""

    reverse_train_dataset_before_save: bool = False
    """Save the training rows in reverse order. It has an effect only when they are sorted or
    dataloader_shuffle_training is false, since they are otherwise shuffled anyway."""

    processing_max_batch_size: PositiveInt = 100000
    """The maximum number of rows written to disk at once. It never changes the dataset, and rarely needs changing."""

    def __post_init__(self) -> None:
        for key in ("dataset_offset", "dataset_length"):
            value = getattr(self, key)
            # 1.0 could mean one row or all of them.
            unclear = isinstance(value, float) and (not math.isfinite(value) or value == 1 or (value > 1 and value % 1))
            if unclear or isinstance(value, bool):
                raise UserError(
                    f"data.{key} is {value!r}. Give a fraction below 1, such as 0.5, a number of rows without a "
                    "decimal point, such as 100, or -1 to turn it off."
                )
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
    """How many rows to hold out for validation: a fraction such as 0.01 (rounded up) or a whole number of rows, at
    least one. Duplicates of a row count once, and all of them stay out of training. A few hundred rows give a stable
    validation loss; more make each validation longer."""

    test_split_shuffle: bool = False
    """Shuffle the rows once, the same way every time, before the validation rows are taken. With false, they are the
    last ones. Turn it on if the file is sorted, as by topic or date."""

    dataloader_shuffle_training: bool = True
    """Shuffle the training rows in each epoch, based on the seed. With false, they come in the saved order. Turn it off
    only if that order is deliberate: long runs of similar rows make the model forget the others."""

    dataloader_swap_train_test_split: bool = False
    """Train on the validation rows and validate on the others, for a quick trial. The saved data stays as it is."""

    def __post_init__(self) -> None:
        if isinstance(self.test_split, bool) or not (isinstance(self.test_split, int) or -1 <= self.test_split <= 1):
            raise UserError(
                f"data.test_split is {self.test_split!r}. Give a fraction such as 0.01, "
                "or a number of rows without a decimal point, such as 100."
            )


@dataclass(frozen=True, kw_only=True)
class PackingOptions:
    """Joining several short documents into one training sample."""

    packing_enable: bool = False
    """Sequence packing: join whole documents into samples of about equal length, called packs. A step then holds more
    documents, since the batch size counts packs. Nothing is cut. Validation rows and rechunked data are never packed.
    Turn it on if lengths vary widely and you want each step to hold about the same number of tokens."""

    packing_chunksize: PositiveInt = 4096
    """A pack holds up to this many tokens. A longer document raises that to the next multiple of this number, for its
    own pack and the others of its group (see packing_batchsize). Start with model.ctx_len; larger packs mean fewer and
    longer steps."""

    packing_min_ctx_len: int = -1
    """The minimum capacity of a pack, in tokens; -1 means packing_chunksize. It is for older configs: set
    packing_chunksize instead."""

    packing_batchsize: PositiveInt = 20160
    """This many consecutive packs form a group, and all of them get the capacity that its longest document needs. Lower
    it if a few very long documents make all packs long."""

    packing_in_sequence: bool = False
    """Take the documents in their order, instead of shuffling them once before packing. Each still goes into the first
    pack with room for it. Turn it on only if that order is deliberate."""

    packing_reset_state: bool = True
    """Reset the model's state at the start of each document in a pack, so that the model learns the same as without
    packing. With false, the state carries over from one document to the next, as in RWKV-infctx-trainer. Turn it off
    only to teach a model to move on to a new topic without a reset."""


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """Where the tokenized data is kept."""

    data_path: str | None = None
    """The directory that holds the tokenized dataset, local or on S3 (s3://bucket/directory). With a source, it is
    built there, and rebuilt whenever the files, the tokenizer or the settings change. Give it a directory of its
    own."""

    data_path_storage_options: dict[str, Any] | None = field(default=None, repr=False)
    """Credentials and settings for a data_path on S3, such as {key: ..., secret: ..., endpoint_url: ...}. Without it,
    the usual AWS environment variables and files apply. It is left out of every log and saved config."""

    skip_datapath_setup: bool = False
    """Use data_path as it is, without looking at the source files. Later changes to them, or to the settings that shape
    the data, then have no effect. Turn it on where the source files are absent, or to resume after they changed."""

    datapack_config_path: str | None = None
    """A datapack file, which mixes several sources and names its own data_path. It replaces source."""

    def __post_init__(self) -> None:
        if "@" in str(self.data_path).partition("://")[2].partition("/")[0]:
            raise UserError(
                "data.data_path holds a login. Move it to data.data_path_storage_options, which is kept secret."
            )


@dataclass(frozen=True, kw_only=True)
class LoadingOptions:
    """Reading the data during the run."""

    streaming: bool = False
    """Tokenize the source while training instead of beforehand, for a corpus too large to prepare. It needs
    trainer.max_steps, and validates only on validation_data_dir or the source's own test split."""

    streaming_shuffle_rows: PositiveInt = 2000
    """The size of the shuffle buffer when streaming, in samples. Raise it tenfold if the source is sorted by topic:
    that mixes distant rows better, but needs more memory and starts more slowly."""

    streaming_validation_rows: PositiveInt = 1000
    """When streaming, validate on at most this many samples, from the start of the validation data. Lower it if
    validation takes too long; its loss is then a rougher estimate. Duplicates of these samples in the stream are not
    trained on."""

    dataloader_num_workers: NonNegativeInt = 0
    """The number of threads that prefetch the rows of later steps during training. The rows and their order stay the
    same. Try 1 when streaming, which uses only one thread, or 2 to 4 if the data is on a slow network disk; each costs
    a little memory."""

    dataloader_prefetch_factor: PositiveInt = 4
    """How many steps each data loader thread may read ahead, or when streaming, how many blocks of half a megabyte.
    Raise it if the disk stalls now and then."""

    dataloader_pin_memory: bool = True
    """Copy tokens and boundary states to and from a GPU through pinned (page-locked) memory, so that the GPU does not
    wait for the copy. Turn it off only if the machine limits such memory; steps then take a little longer."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(
    SourceOptions,
    StorageOptions,
    TokenOptions,
    FormatOptions,
    MultiColumnOptions,
    ChatOptions,
    ConversationOptions,
    PreferenceRowOptions,
    ShapingOptions,
    PackingOptions,
    SplitOptions,
    LoadingOptions,
):
    """The data to train on."""

    def __post_init__(self) -> None:
        check_groups("data.", DataOptions, self)
        for key, remedy in _NOT_FOR_PREFERENCES.items() if self.preference_rows else ():
            if getattr(self, key):
                raise UserError(f"data.{key} does not work with preference tuning (model.objective). {remedy}.")

    def require_data_path(self) -> None:
        """Refuse options that name no place for the tokenized data. A preview needs none."""
        if not (self.data_path or self.datapack_config_path or self.streaming):
            raise UserError(
                "data.data_path is not set. Name a directory for the tokenized data, "
                "such as `data_path: datapath/mine`."
            )

    @property
    def named_columns(self) -> list[str]:
        keys = (self.custom_text_key, self.chat_key, self.conversation_key, *(self.multi_column_keys or ()))
        return [key for key in keys if key]

    @property
    def chunk_size(self) -> int | None:
        """The length that documents are rechunked to, or None if they stay whole."""
        wanted = self.text_rechunk_force or (self.source == "text" and self.text_rechunk_auto)
        return self.text_rechunk_size if wanted and self.text_rechunk_size > 0 else None

    @property
    def joins_documents(self) -> bool:
        """Whether a chunk may hold several documents."""
        return self.chunk_size is not None and self.text_rechunk_join

    @property
    def packs(self) -> bool:
        """Whether the training rows are packed. Rechunked rows are full already."""
        return self.packing_enable and self.chunk_size is None

    @property
    def keeps_order(self) -> bool:
        """Whether the training rows end up sorted, so that training must not shuffle them."""
        return self.sort_by_length and (self.packing_in_sequence or not self.packs)

    def separator(self, end_token: int) -> int | None:
        """Return the token that separates documents within a row, since a text file may hold many."""
        return end_token if self.source == "text" else None
