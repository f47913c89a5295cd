"""`infctx evaluate`"""

import json
import logging
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from infctx.cli.evaluate_arguments import Settings, read_arguments
from infctx.console import counted
from infctx.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from infctx.evaluate.reader import Reader
    from infctx.evaluate.rows import Rows

log = logging.getLogger(__name__)

JSON_VERSION = 1
_CHUNKS = "--data.text_rechunk_size=4096"


def evaluate(arguments: list[str]) -> None:
    args, settings = read_arguments(arguments)
    if args.plot:
        from infctx.figures import check_picture_path

        check_picture_path(args.plot)
    if args.passkey:
        _Evaluation(args, settings).passkey()
        return
    keys = _data_keys(args, settings)
    with TemporaryDirectory(prefix="infctx-evaluate-", ignore_cleanup_errors=True) as scratch:
        _Evaluation(args, settings).loss(keys, Path(scratch))


def _data_keys(args: Namespace, settings: Settings) -> dict[str, Any]:
    is_datapack = settings.datapack or settings.data.get("datapack_config_path")
    if not args.data:
        if not (is_datapack or settings.data.get("source") or settings.data.get("data_path")):
            raise UserError("Neither data.source nor data.data_path is set. Set one, or name a file or folder.")
        return settings.data
    if is_datapack:
        raise UserError(f"A datapack has no one format to read {args.data!r} in. Leave it out, and use --data.* flags.")

    from infctx.evaluate.bare_path import keys_for_path

    return keys_for_path(args.data, settings.data, settings.flags)


class _Evaluation:
    """The model's weights are loaded last, when everything else is known to be in order."""

    def __init__(self, args: Namespace, settings: Settings) -> None:
        from infctx.cli.model_flags import read_model_flags
        from infctx.ops.devices import choose_device, usable_precision
        from infctx.weights.metadata import ModelMetadata

        self._args, self._settings, self._device = args, settings, choose_device(args.device)
        self._precision = usable_precision(args.precision or settings.precision, self._device)
        spec, self._state = read_model_flags(args.model, args.base, args.state)
        self._model = ModelMetadata.read(spec.vocab_size, args.state, args.model)

    def loss(self, keys: dict[str, Any], scratch: Path) -> None:
        from infctx.evaluate.loss import count_predictions, measure_loss
        from infctx.evaluate.passages import Window, passages_of
        from infctx.evaluate.tables import loss_table, position_table
        from infctx.evaluate.text_settings import byte_counts

        args, rows = self._args, self._rows(keys, scratch)
        window = Window(args.window, args.stride) if args.window else None
        total = count_predictions(passages_of(rows.read(), window))
        tokenizer, sizes = byte_counts(self._model, rows.tokenizer, keys.get("autoTokenizer"))
        split = "all rows" if rows.split == "all" else f"the {rows.split} rows"
        what = (
            f"up to {counted(args.rows, 'row' if rows.split == 'all' else f'{rows.split} row')}" if args.rows else split
        )
        what += f", in windows of {counted(window.size, 'token')} at a stride of {window.stride:,}" if window else ""
        reader = self._reader(f"Scoring {what}", total)
        result = measure_loss(reader, passages_of(rows.read(), window), total, sizes)

        record = {"data": args.data, "configs": args.config, "split": rows.split, "row_limit": args.rows}
        record |= {"window": args.window, "stride": args.stride, "perplexity": result.perplexity, **asdict(result)}
        record["by_position"] = [asdict(one) | {"thin": one.is_thin} for one in result.by_position]
        tables = [loss_table(result), *([position_table(result.by_position)] if args.by_position else [])]
        self._print(tokenizer, record, "\n\n".join(tables))
        if (args.by_position or args.plot) and all(one.is_thin for one in result.by_position):
            log.warning(
                f"With {counted(result.documents, 'document')}, the loss by position says more about the text than "
                f"about the model. Add documents, or cut a long file into many: infctx evaluate MODEL FILE {_CHUNKS}"
            )
        if args.plot:
            from infctx.evaluate.plots import position_figure

            data = Path(args.data).absolute().name if args.data else split
            title = f"Loss by position: {Path(args.model).name} on {data}"
            self._save(position_figure(result.by_position, title, window))

    def passkey(self) -> None:
        from infctx.evaluate.passkey import PasskeyTest
        from infctx.evaluate.tables import passkey_table, share_found
        from infctx.weights.metadata import tokenizer_for

        args, keys = self._args, self._settings.data
        name, settings = keys.get("tokenizer"), keys.get("autoTokenizer")
        tokenizer = tokenizer_for(
            self._model, None if name == "binidx" else name, {"auto_tokenizer": settings} if settings else None
        )
        test = PasskeyTest(tokenizer, self._model.vocab_size, args.lengths, args.depths, args.trials, args.seed)
        cells = test.run(self._reader("Looking for the keys", test.predictions))
        record = {"seed": args.seed, "share_found": share_found(cells), "cells": list(map(asdict, cells))}
        self._print(tokenizer.name, record, passkey_table(cells))
        if args.plot:
            from infctx.evaluate.plots import passkey_figure

            self._save(passkey_figure(cells, f"Passkey test: {Path(args.model).name}"))

    def _rows(self, keys: dict[str, Any], scratch: Path) -> "Rows":
        from infctx.config.data import DataOptions
        from infctx.data.streaming import require_streamable_source
        from infctx.evaluate.rows import prepared_rows, streamed_rows
        from infctx.evaluate.saved_data import SavedData
        from infctx.evaluate.text_settings import as_in_training
        from infctx.weights.data_tokenizer import DataTokenizer
        from infctx.weights.metadata import FLAG

        args, vocab_size, suiting = self._args, self._model.vocab_size, DataTokenizer(self._model, FLAG)
        saved, options = SavedData(scratch, suiting), None
        if datapack := self._settings.datapack:
            data = saved.open_datapack(datapack, keys["skip_datapath_setup"])
        else:
            keys = as_in_training(keys, self._model) if args.data and not args.config else keys
            keys = keys | {"data_path": keys.get("data_path") or str(scratch / "data")}
            options = DataOptions(**keys)
            if options.streaming:
                require_streamable_source(options)
                return streamed_rows(suiting.suit(options), vocab_size, args.split, args.rows, is_bare=bool(args.data))
            data = saved.open(options)
        suiting.check(data, options)
        return prepared_rows(data, args.split, args.rows, suiting.name_for(data, options))

    def _reader(self, task: str, total: int) -> "Reader":
        from infctx.evaluate.reader import Reader
        from infctx.weights.inference import load_at
        from infctx.weights.load import interpret_file

        args, device = self._args, self._device
        log.info(f"{task}: {total:,} tokens to read, on {device} at precision {self._precision}.")
        load = partial(load_at, self._precision, device=device, state=self._state)
        model, autocast = interpret_file(args.model, load, args.base)
        return Reader(model, args.ctx_len, args.microbatch_size or (1 if device.type == "cpu" else 8), autocast)

    def _print(self, tokenizer: str | None, results: dict[str, Any], text: str) -> None:
        args = self._args
        record = {"format_version": JSON_VERSION, "model": args.model, "state": args.state, "tokenizer": tokenizer}
        record |= {"device": str(self._device), "precision": self._precision}
        print(json.dumps(record | results, indent=2) if args.json else text, flush=True)

    def _save(self, figure: "Figure") -> None:
        from infctx.figures import save_figure

        log.info(f"Wrote {save_figure(figure, self._args.plot)}.")
