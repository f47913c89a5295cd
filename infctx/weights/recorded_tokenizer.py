"""Data for a model that records its tokenizer: built with that one, or else announced."""

import logging
from dataclasses import replace

from infctx.options.data import DataOptions
from infctx.tokenizer import MODEL_VOCAB_SIZES, tokenizer_of_size
from infctx.weights.metadata import TokenizerMetadata

log = logging.getLogger(__name__)


def with_recorded_tokenizer(options: DataOptions, usage: TokenizerMetadata | None, vocab_size: int) -> DataOptions:
    """Options that come to the same tokenizer anyway stay as they are, so that their saved data still suits."""
    is_built = options.source not in (None, "binidx") and (options.streaming or not options.skip_datapath_setup)
    if options.tokenizer or not is_built or usage is None or usage.tokenizer in (None, tokenizer_of_size(vocab_size)):
        return options
    log.info(f"The model records the tokenizer {usage.tokenizer!r}, so that is used. data.tokenizer names another.")
    settings = options.autoTokenizer or usage.tokenizer_settings.get("auto_tokenizer")
    return replace(options, tokenizer=usage.tokenizer, autoTokenizer=settings)


def warn_of_other_tokenizer(model: TokenizerMetadata | None, data: TokenizerMetadata) -> None:
    if model is None or model.tokenizer is None or data.tokenizer is None:
        return
    if model.tokenizer_identity and data.tokenizer_identity and data.tokenizer not in MODEL_VOCAB_SIZES:
        is_same = model.tokenizer_identity == data.tokenizer_identity  # It may have moved, or been edited in place.
    else:
        is_same = model.tokenizer == data.tokenizer
    if not is_same:
        log.warning(
            f"The model was trained with the tokenizer {model.tokenizer!r}, and the data's, {data.tokenizer!r}, is "
            "ANOTHER. Unless it keeps the same ids, the model reads them as nonsense: check data.tokenizer."
        )
