"""The `data:` keys that say where the samples are saved."""

from dataclasses import dataclass

from infctx.errors import UserError


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """Where the tokenized data is kept."""

    data_path: str | None = None
    """The folder that holds the tokenized data set. Required. With a source, it is built here, and built again
    whenever the files, the tokenizer or the settings change. Give it a folder of its own."""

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
