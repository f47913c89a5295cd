"""The `data:` keys that control how the tokenized dataset is stored and loaded."""

from dataclasses import dataclass, field
from typing import Any

from infctx.config.schema import NonNegativeInt, PositiveInt
from infctx.errors import UserError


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
