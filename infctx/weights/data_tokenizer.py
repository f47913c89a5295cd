"""Build a dataset with the model's tokenizer, and refuse one that another tokenizer made."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from infctx.config.data import DataOptions
from infctx.config.load import read_config
from infctx.console import without_warnings
from infctx.data.datapack.config import read_datapack
from infctx.data.metadata import TokenizerMetadata, on_this_machine, tokenizer_settings
from infctx.data.prepare import uses_saved_data
from infctx.data.store.dataset import Split
from infctx.data.store.prepared import PreparedData
from infctx.errors import Mismatch, report_mismatch
from infctx.tokenizer import MODEL_VOCAB_SIZES, tokenizer_of_size
from infctx.weights.metadata import Candidate, ModelMetadata, find_mismatch, metadata_for, remedy, try_load_tokenizer

log = logging.getLogger(__name__)

_KEY = "--data.tokenizer={}"
_IN_DATAPACK = "in the datapack, under default, set tokenizer: {}"
_REBUILD = "build the data again from its source, in a new data_path, with {}"


class DataTokenizer:
    """Matches data to a model. Call `suit` before building, to fail early, and `check` on the opened data."""

    def __init__(self, model: ModelMetadata, how: str = _KEY) -> None:
        """`how` says where the command's user names a tokenizer, with {} for the name."""
        self.model, self._how = model, how
        self._has_reported = self._key_is_wrong = False

    def suit(self, options: DataOptions, in_datapack: bool = False) -> DataOptions:
        """Fill in the model's tokenizer if the options name none, and stop if they would build with a wrong one."""
        if options.datapack_config_path:
            self.check_datapack(read_config(options.datapack_config_path), options.skip_datapath_setup)
        elif options.source and (options.streaming or not options.skip_datapath_setup):
            options = self._with_model_tokenizer(options)
            self._check_source(options, _IN_DATAPACK if in_datapack else self._how)
        return options

    def check_datapack(self, config: Mapping[str, object], skip_setup: bool) -> None:
        with without_warnings():  # Building gives them.
            entries = [] if skip_setup else read_datapack(config).entries
        for entry in entries:
            if entry.options.source and not entry.options.skip_datapath_setup:
                self._check_source(entry.options, _IN_DATAPACK)

    def check(self, data: PreparedData, options: DataOptions | None) -> None:
        """Stop if saved data was made with a tokenizer that is not the model's."""
        manifest, how = data.manifest, _REBUILD.format(self._how)
        if manifest and manifest.tokenizer != "binidx":
            name, identity = manifest.tokenizer, manifest.tokenizer_identity
            load = partial(try_load_tokenizer, name, manifest.tokenizer_settings or {}, identity)
            self._check(Candidate(name, manifest.tokenizer_vocab_size, identity, load), how)
            return
        # Only the config says what made these ids, and it may be left over from an example.
        claim = _named_in(options, options.tokenizer) if options and options.tokenizer else None
        if claim and find_mismatch(self.model, claim):
            self._key_is_wrong = claim.size > self.model.vocab_size or bool(data.train.first_id_outside(claim.size))
            if not self._key_is_wrong:
                self._check(claim, f"{how}\nIf that one made the data after all, give that key alone.")
        if self.model.tokenizer_name == "world" and _looks_like_neox(data.train) and not self._has_reported:
            fact = f"The token ids in {data.train.name} look like those of neox, but the model's tokenizer is world."
            report_mismatch(Mismatch.TOKENIZER, fact, f"Use the model's own: {how.format('world')}")

    def name_for(self, data: PreparedData, options: DataOptions | None) -> str | None:
        """Name the tokenizer that made data which has passed `check`, if that is known."""
        claim = options.tokenizer if options and not self._key_is_wrong else None
        return next((name for name in (data.tokenizer, claim) if name not in (None, "binidx")), None)

    def metadata(self, found: TokenizerMetadata, options: DataOptions) -> TokenizerMetadata:
        """Return the record for a model that is trained on the data, from what was `found` in it."""
        found = replace(found, template=found.template or self.model.recorded.template)
        if found.tokenizer is None or self._key_is_wrong:  # Ready-made ids leave the model's tokenizer as it is.
            return replace(metadata_for(self.model, None) or TokenizerMetadata(), template=found.template)
        if found.tokenizer in MODEL_VOCAB_SIZES:
            return found
        settings = on_this_machine(found.tokenizer_settings, options)
        if tokenizer := try_load_tokenizer(found.tokenizer, settings, found.tokenizer_identity):
            return replace(found, tokenizer_identity=tokenizer.identity, vocabulary=tokenizer.vocabulary_hash())
        return found

    def _with_model_tokenizer(self, options: DataOptions) -> DataOptions:
        """Set the model's tokenizer in options that name none, unless it is their default anyway."""
        own = self.model.tokenizer_name
        if options.tokenizer or (own and own == tokenizer_of_size(self.model.vocab_size)):
            return options
        if options.source == "binidx":
            return replace(options, tokenizer="binidx")
        if own is None:
            return options
        log.info(f"The model records the tokenizer {own!r}, so that is used. data.tokenizer names another.")
        settings = options.autoTokenizer or self.model.settings_for(own).get("auto_tokenizer")
        return replace(options, tokenizer=own, autoTokenizer=settings)

    def _check_source(self, options: DataOptions, how: str) -> None:
        name = options.tokenizer or tokenizer_of_size(self.model.vocab_size)
        given = _named_in(options, name) if name else None
        if given and find_mismatch(self.model, given) and (options.streaming or not uses_saved_data(options)):
            self._check(given, how)

    def _check(self, given: Candidate, how: str) -> None:
        if not self._has_reported and (fact := find_mismatch(self.model, given)):
            report_mismatch(Mismatch.TOKENIZER, fact, remedy(self.model, given, how))
            self._has_reported = True


def _named_in(options: DataOptions, name: str) -> Candidate | None:
    """Load the named tokenizer, or return None: building reports a failure, and saved data does not need it."""
    load = partial(try_load_tokenizer, name, on_this_machine(tokenizer_settings(options), options))
    if name == "neox":  # Its size is known without a download.
        return Candidate(name, MODEL_VOCAB_SIZES[name].start, "", load)
    return Candidate.of(tokenizer) if (tokenizer := load()) else None


def _looks_like_neox(train: Split) -> bool:
    """Tell whether the ids come close to neox's last one and never pass it."""
    size = MODEL_VOCAB_SIZES["neox"].start
    return bool(train.first_id_outside(size - 300)) and not train.first_id_outside(size)
