"""Prepare a config's data outside a run. Torch is imported only if there is a model to check the data against."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.config.load import Config
from infctx.errors import UserError

if TYPE_CHECKING:
    from infctx.data.store.prepared import PreparedData
    from infctx.weights.data_tokenizer import DataTokenizer

log = logging.getLogger(__name__)


def prepare_for_model(config: Config) -> "PreparedData":
    """Build or open the config's data, with the tokenizer of `model.load_model` if that file exists."""
    if config.datapack is None:
        config.data.require_data_path()
        if config.data.streaming:
            raise UserError("data.streaming is true, so there is nothing to prepare. `infctx preview` shows the rows.")

    from infctx.data.datapack.config import read_datapack
    from infctx.data.prepare import prepare_data

    tokenizer = data_tokenizer_for(config.model.load_model)
    vocab_size, options = tokenizer.model.vocab_size if tokenizer else None, None
    if config.datapack is None:
        options = tokenizer.suit(config.data) if tokenizer else config.data
        data = prepare_data(options, vocab_size)
    else:
        if tokenizer:
            tokenizer.check_datapack(config.datapack, config.data.skip_datapath_setup)
        data = prepare_data(read_datapack(config.datapack, config.data.skip_datapath_setup), vocab_size)
    if tokenizer:
        tokenizer.check(data, options)
    return data


def data_tokenizer_for(model: str | None) -> "DataTokenizer | None":
    """Return what matches data to this model, or None without a model file, which may be written later."""
    from infctx.weights.hub import is_on_hub

    if model is None:
        return None
    if not is_on_hub(model) and not Path(model).expanduser().exists():
        log.warning(f"model.load_model {model!r} does not exist yet, so the data cannot be checked against it.")
        return None

    from infctx.weights.data_tokenizer import DataTokenizer
    from infctx.weights.load import load_spec
    from infctx.weights.metadata import ModelMetadata

    return DataTokenizer(ModelMetadata.read(load_spec(model).vocab_size, model))
