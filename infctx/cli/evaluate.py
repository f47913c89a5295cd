"""`infctx evaluate`: its arguments, and printing its results."""

import argparse
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from infctx import api
from infctx.cli.config_flags import read_config_flags
from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, check_apart, number
from infctx.config.precision import LIGHTNING_NAMES
from infctx.console import counted
from infctx.errors import UserError
from infctx.files import atomic_file, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from infctx.evaluate.compare import Result
    from infctx.weights.load import ModelFiles

log = logging.getLogger(__name__)

JSON_VERSION = 1

_MODE_FLAGS = {
    "loss": ("split", "rows", "window", "stride", "by_position", "row_scores"),
    "passkey": ("lengths", "depths", "trials", "seed"),
    "lambada": ("rows", "row_scores"),
    "tasks": ("rows", "row_scores", "lengths", "num_fewshot", "chat", "include_path", "metadata", "batch_size"),
}
_HARDWARE_FLAGS = ("device", "devices", "precision", "ctx_len", "microbatch_size")
_MODEL_SUFFIXES = (".pth", ".ckpt", ".safetensors")
_ROW_OF_SCORES = re.compile(rb'{"model": ".*?", "(document": \d+, "loss|row": \d+, "word|task": ".*?", "doc_id)": ')
_LONGEST_PASSKEY = 2**27


class _Outcome(NamedTuple):
    result: "Result"
    record: dict[str, object]
    """The part of the JSON output that is particular to the mode."""
    table: str
    figure: "Callable[[], Figure] | None" = None
    """Draws a more detailed plot than `api.compare`, for a single model."""


def evaluate(arguments: list[str]) -> None:
    own, for_data = _split_data_flags(arguments)
    parser = _parser()
    args, others = parser.parse_known_intermixed_args(own)
    if others:
        parser.error(f"unrecognized arguments: {others[0]}")
    mode = _mode(args, for_data)
    models, args.data = _split_paths(args.model, mode, has_data_keys=bool(args.config or for_data))

    from infctx.evaluate.options import EvaluationConfig, Window

    Window.of(args.window, args.stride)
    config = _read_config(args, for_data)
    EvaluationConfig.from_config(config, args.data)  # Reports a wrong path before torch is imported.
    if args.plot:
        from infctx.figures import check_plot_path

        check_plot_path(args.plot)

    from infctx.weights.load import ModelFiles

    every_model = [ModelFiles(model, args.base, state=args.state) for model in models]
    for files in every_model:
        files.spec()  # A mistake in the last model should not wait for the others' results.
    measure, outcomes = {"loss": _loss, "passkey": _passkey, "lambada": _lambada, "tasks": _tasks}[mode], {}
    with _row_writer(args) as write_row:
        for name, files in zip(models, every_model, strict=True):
            outcomes[name] = outcome = measure(args, files, config)
            if not args.json:
                print(outcome.table if len(models) == 1 else f"{name}\n{outcome.table}\n", flush=True)
            for row in getattr(outcome.result, "row_scores", ()):
                write_row({"model": name, **row})
    _report(args, outcomes)


def _report(args: argparse.Namespace, outcomes: Mapping[str, _Outcome]) -> None:
    """Print and plot what covers all the models. Printing comes first, so that a failed plot loses no result."""
    results, (first, *others) = {name: one.result for name, one in outcomes.items()}, outcomes.values()
    table = api.compare(results)
    if args.json:
        records = [_header(name, one.result) | one.record for name, one in outcomes.items()]
        print(json.dumps(records if others else records[0], indent=2), flush=True)
    elif others:
        print(table + ("\nLower is better." if isinstance(first.result, api.LossResult) else ""), flush=True)
    if args.plot:
        from infctx.evaluate.compare import comparison_figure
        from infctx.figures import save_figure

        figure = first.figure() if first.figure and not others else comparison_figure(results)
        log.info(f"Wrote {save_figure(figure, args.plot)}.")


def _loss(args: argparse.Namespace, files: "ModelFiles", config: api.Config) -> _Outcome:
    from infctx.evaluate.options import Window
    from infctx.evaluate.report import loss_table, position_figure, position_table

    flags, window = _given(args, "split", "window", "stride", *_HARDWARE_FLAGS), Window.of(args.window, args.stride)
    result = api.evaluate(
        files, args.data, config=config, max_rows=args.rows, row_scores=bool(args.row_scores), **flags
    )
    record = {"data": args.data, "configs": args.config, "split": result.split, "row_limit": args.rows}
    record |= {"window": args.window, "stride": window and window.stride}
    record |= {
        key: getattr(result, key) for key in ("perplexity", "loss", "bits_per_byte", "tokens", "bytes", "documents")
    }
    record["by_position"] = [asdict(one) | {"thin": one.is_thin} for one in result.by_position]
    if (args.by_position or args.plot) and all(one.is_thin for one in result.by_position):
        log.warning(
            f"With {counted(result.documents, 'document')}, the loss by position says more about the text than about "
            "the model. Add documents, or cut a long file into many: "
            "infctx evaluate MODEL FILE --data.text_rechunk_size=4096"
        )
    table = loss_table(result) + (f"\n\n{position_table(result.by_position)}" if args.by_position else "")
    rows = "all rows" if result.split == "all" else f"the {result.split} rows"
    title = f"Loss by position: {Path(files.path).name} on {Path(args.data).absolute().name if args.data else rows}"
    return _Outcome(result, record, table, lambda: position_figure(result.by_position, title, window))


def _passkey(args: argparse.Namespace, files: "ModelFiles", config: api.Config) -> _Outcome:
    from infctx.evaluate.report import passkey_figure, passkey_table

    flags = _lists(args, "lengths", "depths") | _given(args, "trials", "seed", *_HARDWARE_FLAGS)
    result, title = api.passkey(files, config=config, **flags), f"Passkey test: {Path(files.path).name}"
    record = {"seed": result.seed, "share_found": result.share_found, "cells": list(map(asdict, result.cells))}
    return _Outcome(result, record, passkey_table(result.cells), lambda: passkey_figure(result.cells, title))


def _lambada(args: argparse.Namespace, files: "ModelFiles", config: api.Config) -> _Outcome:
    from infctx.evaluate.report import lambada_table

    result = api.lambada(files, args.lambada, max_rows=args.rows, config=config, **_given(args, *_HARDWARE_FLAGS))
    record = {"data": args.lambada} | {key: getattr(result, key) for key in ("accuracy", "perplexity", "passages")}
    return _Outcome(result, record, lambada_table(result))


def _tasks(args: argparse.Namespace, files: "ModelFiles", config: api.Config) -> _Outcome:
    from infctx.evaluate.report import tasks_table

    names = [name for part in args.tasks for name in ([part] if Path(part).is_file() else part.split(",")) if name]
    flags = _given(args, "include_path", "num_fewshot", "chat", "metadata", "batch_size", *_HARDWARE_FLAGS)
    flags |= _lists(args, "lengths")
    result = api.tasks(files, names, max_rows=args.rows, row_scores=bool(args.row_scores), config=config, **flags)
    record = {"tasks": names, "chat": bool(args.chat), "row_limit": args.rows, "scores": [*map(asdict, result.scores)]}
    return _Outcome(result, record, tasks_table(result.scores))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _lists(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: list(chain(*parts)) for name, parts in _given(args, *names).items()}


def _header(model: str, result: "Result") -> dict[str, object]:
    setup = result.setup
    assert setup is not None
    files = {"model": model, "adapter": setup.files.adapter, "state": setup.files.state}
    settings = {"tokenizer": result.tokenizer, "device": str(setup.device), "precision": setup.precision}
    return {"format_version": JSON_VERSION, **files, **settings}


@contextmanager
def _row_writer(args: argparse.Namespace) -> Iterator[Callable[[Mapping[str, object]], object]]:
    """Open --row_scores before the work starts. It replaces nothing but an earlier file of scores."""
    if not args.row_scores:
        yield lambda row: None
        return
    path = Path(args.row_scores).expanduser()
    if path.suffix != ".jsonl":
        raise UserError("--row_scores writes JSON Lines. Name a .jsonl file, as in --row_scores scores.jsonl.")
    if source := args.data or args.lambada:
        check_apart(path, "--row_scores", source)

    def write(row: Mapping[str, object]) -> None:
        with writing(path):
            print(json.dumps(row, ensure_ascii=False), file=file)

    with ExitStack() as stack:
        with writing(path):
            if path.exists() and not _holds_scores(path):
                raise UserError(f"--row_scores would replace {str(path)!r}, which holds no scores. Name a new file.")
            temporary = stack.enter_context(atomic_file(path))
            file = stack.enter_context(temporary.open("w", encoding="utf-8", errors="backslashreplace"))
        yield write
        with writing(path):
            stack.close()
    log.info(f"Wrote {path}.")


def _holds_scores(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_ROW_OF_SCORES.match(file.read(8192)))


def _parser() -> ShortErrors:
    parser = ShortErrors(
        prog="infctx evaluate",
        usage="%(prog)s MODEL [MODEL ...] [DATA] [-c CONFIG] [--data.KEY VALUE ...] [options]\n"
        "       %(prog)s MODEL [MODEL ...] (--tasks TASK ... | --lambada FILE | --passkey) [options]",
        description="Measure the loss, perplexity and bits per byte of one or more models on any data, or run "
        "benchmarks or a passkey test.",
        epilog="Any data key of a config can be given as a flag, as in --data.custom_text_key=code. "
        "`infctx prepare --help` lists them.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="+", help="a model file or a checkpoint; several are compared")
    add("data", metavar="DATA", nargs="?", help="a file or directory, all of which is scored, as whole documents")
    add("-c", "--config", action="append", default=[], help="a training config or a datapack file, for its data")
    add("--tokenizer", help="a name or path, as data.tokenizer takes it; by default the model's own")
    add_mismatch_flag(parser, "tokenizer, base_model, stale_data")
    add("--state", help="a file from `export --format state` that each document starts from")
    add("--base", help="the model that a run of LoRA, MiSS or state tuning started from, if it has moved")
    add("--plot", metavar="FILE", help="plot the loss by position, the keys found or the scores, of all models")
    add("--rows", type=number(int, 1), help="score only the first N rows, of each task and length")
    add("--row_scores", "--row-scores", metavar="FILE", help="also write each row's score, as JSON Lines")
    add("--json", action="store_true", help="print the results as JSON")
    add("--log_level", "--log-level", help="debug, info, warning or error")

    add = parser.add_argument_group("loss").add_argument
    add("--split", choices=["test", "train", "all"], help="which of a config's rows to score (test)")
    add("--by_position", "--by-position", action="store_true", default=None, help="also list the loss by position")
    add("--window", type=number(int, 1), help="predict from at most this many tokens, not the whole document")
    add("--stride", type=number(int, 1), help="tokens from one window's start to the next (half a window)")

    add = parser.add_argument_group("benchmarks").add_argument
    add("--lambada", metavar="FILE", help="predict the last word of each passage in RWKV-LM's lambada_test.jsonl")
    add("--tasks", metavar="TASK", nargs="+", help="tasks of lm-evaluation-harness, by name or as YAML files")
    add("--include_path", "--include-path", metavar="DIR", help="a directory of further tasks, to name in --tasks")
    add(
        "--num_fewshot", "--num-fewshot", metavar="N", type=number(int, 0), help="examples in a prompt (the task's own)"
    )
    add("--chat", action="store_true", default=None, help="ask the tasks in the model's chat template")
    add("--metadata", metavar="JSON", type=_json_object, help="settings for tasks that make their own data")
    add("--batch_size", "--batch-size", metavar="N", type=number(int, 1), help="answers generated at once (64)")

    add = parser.add_argument_group("passkey test").add_argument
    add("--passkey", action="store_true", help="hide a number in filler text, and ask for it at the end")
    add("--lengths", type=_lengths, nargs="+", help="tokens in the prompt, for RULER too; 4k is 4096 (512 1k 2k 4k 8k)")
    add("--depths", type=_depths, nargs="+", help="where the key lies, from 0, the start, to 100 (0 25 50 75 100)")
    add("--trials", type=number(int, 1, 10_000), help="keys for each length and depth (5)")
    add("--seed", type=SEED, help="the random seed of the keys (0)")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    add("--devices", type=number(int, 1, 1024), help="split even one document over this many GPUs or processes (1)")
    add("--precision", choices=LIGHTNING_NAMES, help="by default the config's; without one, 16 bits on a GPU, else 32")
    add(
        "--ctx_len",
        "--ctx-len",
        type=number(int, 1, 2**20),
        default=1024,
        help="tokens in each row of a forward pass (1024)",
    )
    add(
        "--microbatch_size",
        "--microbatch-size",
        type=number(int, 1, 1024),
        help="batch rows in a forward pass (1 on a CPU, else 8)",
    )
    return parser


def _lengths(text: str) -> list[int]:
    matches = [re.fullmatch(r"(\d{1,12})(k?)", part, re.IGNORECASE) for part in text.rstrip(",").split(",")]
    lengths = [int(match[1]) * (1024 if match[2] else 1) if match else 0 for match in matches]
    if not all(0 < length <= _LONGEST_PASSKEY for length in lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tokens up to {_LONGEST_PASSKEY}, such as 500 or 4k")
    return lengths


def _depths(text: str) -> list[int]:
    parts = [part.removesuffix("%") for part in text.rstrip(",").split(",")]
    if not all(re.fullmatch(r"\d\d?|100", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole percentage from 0 to 100")
    return list(map(int, parts))


def _split_data_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the other arguments and the `--data.*` flags, whose values argparse would mistake for DATA."""
    own, for_data, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--data."):
            own.append(argument)
        elif "=" in argument:
            for_data.append(argument)
        elif remaining and not re.match(r"--|-[a-z]", remaining[0]):
            for_data.append(f"{argument}={remaining.pop(0)}")
        else:
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
    return own, for_data


def _mode(args: argparse.Namespace, for_data: list[str]) -> str:
    """Return what to measure, after checking that every flag applies to it."""
    mode, *others = [name for name in _MODE_FLAGS if getattr(args, name, None)] or ["loss"]
    if others:
        raise UserError(f"--{mode} and --{others[0]} are separate measurements. Run one at a time.")
    ignored = [name for name in _given(args, *chain(*_MODE_FLAGS.values())) if name not in _MODE_FLAGS[mode]]
    if mode == "loss" and ignored:
        modes = " or ".join(f"--{name}" for name, flags in _MODE_FLAGS.items() if ignored[0] in flags)
        raise UserError(f"--{ignored[0]} has no effect on the loss. Add {modes}, or remove it.")
    ignored += [key for flag in for_data if "tokenizer" not in (key := flag[2:].partition("=")[0]).lower()]
    if mode != "loss" and ignored:
        raise UserError(f"--{ignored[0]} has no effect with --{mode}. Remove one of them.")
    return mode


def _split_paths(paths: list[str], mode: str, has_data_keys: bool) -> tuple[list[str], str | None]:
    """Return the models, and the data if the last path is no model."""
    for path in paths:
        if path.endswith((".yml", ".yaml")):
            raise UserError(f"Put -c before the config, and name the model first: infctx evaluate MODEL -c {path}")
    models, data = (paths, None) if len(paths) == 1 or _is_model(paths[-1]) else (paths[:-1], paths[-1])
    if extra := [path for path in models[1:] if not _is_model(path)]:
        raise UserError(f"{extra[0]!r} is a path too many. Name the models, and then one file or directory of data.")
    if data and mode != "loss":
        raise UserError(f"{data!r} has no effect with --{mode}: it is no model, and no other data is read. Remove it.")
    if mode == "loss" and not (data or has_data_keys):
        raise UserError(
            "Nothing says what to measure. After the models, add a file or directory of data, -c CONFIG, --tasks, "
            "--lambada or --passkey."
        )
    if repeated := [path for path in models if models.count(path) > 1]:
        raise UserError(f"The model {repeated[0]!r} is named twice. Remove one.")
    return models, data


def _is_model(name: str) -> bool:
    """Tell a model from data by its name, without torch."""
    path = Path(name).expanduser()
    has_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    is_directory = (path / "last.ckpt").exists() or (has_weights and (path / "config.json").exists())
    return path.suffix in _MODEL_SUFFIXES or name.startswith("hf://") or is_directory


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""{text!r} is no JSON object, such as '{{"key": "value"}}'""")


def _read_config(args: argparse.Namespace, for_data: list[str]) -> api.Config:
    arguments = [*(f"--config={path}" for path in args.config), *for_data]
    for key, value in (("log_level", args.log_level), ("data.tokenizer", args.tokenizer)):
        arguments += [f"--{key}={value}"] if value else []
    return read_config_flags(arguments, data_only=True)
