"""The keys under `data:`."""

from dataclasses import dataclass

from infctx.options.data_format import FormatOptions, TokenOptions
from infctx.options.data_shaping import ShapingOptions, SplitOptions
from infctx.options.data_source import SourceOptions
from infctx.options.data_storage import StorageOptions


@dataclass(frozen=True, kw_only=True)
class DataOptions(SourceOptions, StorageOptions, TokenOptions, FormatOptions, ShapingOptions, SplitOptions):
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
