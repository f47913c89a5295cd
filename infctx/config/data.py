"""The keys under `data:`."""

from dataclasses import dataclass

from infctx.config.data_format import ChatOptions, ConversationOptions, FormatOptions, MultiColumnOptions, TokenOptions
from infctx.config.data_shaping import PackingOptions, ShapingOptions, SplitOptions
from infctx.config.data_source import SourceOptions
from infctx.config.data_storage import LoadingOptions, StorageOptions
from infctx.config.preference import PreferenceRowOptions
from infctx.config.schema import check_ranges
from infctx.errors import UserError

_NOT_FOR_PREFERENCES = {
    "streaming": "The rows must be prepared, so that validation shares no prompt with them. Set data.data_path instead",
    "datapack_config_path": "To use several files, put them in one directory and name that in data.source_data_dir",
    "packing_enable": "Remove it. For steps of equal size, set trainer.target_batch_tokens",
    "text_rechunk_force": "It would cut the answers apart. Remove it",
    "data_prefix_skip_mask": "Only the answers are trained, and all of each. Remove it",
    "disable_prompt_completion_mask": "Only the answers are trained. Remove it",
}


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
        check_ranges("data", self)
        for group in DataOptions.__bases__:
            if check := getattr(group, "__post_init__", None):
                check(self)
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
