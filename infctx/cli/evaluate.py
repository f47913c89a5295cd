"""`infctx evaluate`: its arguments, and printing its results."""

import argparse
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from infctx import api
from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, add_model_flags, check_apart, flag_adder, number
from infctx.cli.training import read_config_flags
from infctx.config.trainer import LIGHTNING_NAMES
from infctx.console import counted
from infctx.errors import UserError
from infctx.files import atomic_file, require_writable, writing

if TYPE_CHECKING:
    from infctx.evaluate.measurement import Result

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


def evaluate(arguments: list[str]) -> None:
    own, for_data = _split_data_flags(arguments)
    args = _parser().parse_args(own)
    mode = _mode(args, for_data)
    models, args.data = _split_paths(args.model, mode, has_data_keys=bool(args.config or for_data))

    from infctx.evaluate.options import Window, keys_to_read

    # These report mistakes before torch is imported.
    Window.of(args.window, args.stride)
    config = _read_config(args, for_data)
    if mode == "loss":
        keys_to_read(config, args.data)
    if args.plot:
        from infctx.figures import check_plot_path

        check_plot_path(args.plot)
    scores_path = args.row_scores and _checked_scores_path(args.row_scores, args.data or args.lambada)

    from infctx.evaluate.compare import compare, save_plot

    every_model = {name: api.ModelFiles(name, args.base, state=args.state) for name in models}
    for files in every_model.values():
        files.spec()  # A mistake in the last model should not wait for the others' results.
    results = {}
    for name, files in every_model.items():
        results[name] = result = _measure(mode, args, files, config)
        if not args.json:
            table = result.table()
            if args.by_position and isinstance(result, api.LossResult):
                table += f"\n\n{result.position_table()}"
            print(table if len(models) == 1 else f"{name}\n{table}\n", flush=True)

    # Printing comes first, so that a failure to write a file loses no result.
    comparison = compare(results)
    if args.json:
        configs = {"configs": args.config} if mode == "loss" else {}
        records = [_record(name, result) | configs for name, result in results.items()]
        print(json.dumps(records if len(models) > 1 else records[0], indent=2, default=asdict), flush=True)
    elif len(models) > 1:
        print(comparison + ("\nLower is better." if mode == "loss" else ""), flush=True)
    if scores_path:
        _write_row_scores(results, scores_path)
    if args.plot:
        save_plot(results, args.plot)


def _measure(mode: str, args: argparse.Namespace, files: "api.ModelFiles", config: api.Config) -> "Result":
    """Call the mode's function with the flags that were given. Most have the name of its argument."""
    given = {name: value for name in (*_MODE_FLAGS[mode], *_HARDWARE_FLAGS) if (value := vars(args)[name]) is not None}
    given |= {name: list(chain(*given[name])) for name in given.keys() & {"lengths", "depths"}}
    given.pop("by_position", None)
    if "rows" in given:
        given["max_rows"] = given.pop("rows")
    row_scores = bool(given.pop("row_scores", None))
    if mode == "passkey":
        return api.passkey(files, config=config, **given)
    if mode == "lambada":
        return api.lambada(files, args.lambada, config=config, **given)
    if mode == "tasks":
        names = [name for part in args.tasks for name in ([part] if Path(part).is_file() else part.split(",")) if name]
        return api.tasks(files, names, config=config, row_scores=row_scores, **given)
    result = api.evaluate(files, args.data, config=config, row_scores=row_scores, **given)
    if (args.by_position or args.plot) and all(one.thin for one in result.by_position):
        log.warning(
            f"With {counted(result.documents, 'document')}, the loss by position says more about the text than about "
            "the model. Add documents, or cut a long file into many: "
            "infctx evaluate MODEL FILE --data.text_rechunk_size=4096"
        )
    return result


def _record(model: str, result: "Result") -> dict[str, object]:
    figures = {field.name: getattr(result, field.name) for field in fields(result) if field.repr}
    return {"format_version": JSON_VERSION, "model": model, **result.settings, **figures}


def _checked_scores_path(name: str, source: str | None) -> Path:
    """Check --row_scores before the work starts. It replaces nothing but an earlier file of scores."""
    path = Path(name).expanduser()
    if path.suffix != ".jsonl":
        raise UserError("--row_scores writes JSON Lines. Name a .jsonl file, as in --row_scores scores.jsonl.")
    if source:
        check_apart(path, "--row_scores", source)
    with writing(path):
        if path.exists():
            with path.open("rb") as file:
                if not _ROW_OF_SCORES.match(file.read(8192)):
                    raise UserError(f"--row_scores would replace {name!r}, which holds no scores. Name a new file.")
    require_writable(path.parent, "the scores", "Choose another path for --row_scores.")
    return path


def _write_row_scores(results: Mapping[str, "Result"], path: Path) -> None:
    rows = ({"model": name, **row} for name, result in results.items() for row in result.row_scores)
    with writing(path), atomic_file(path) as new, new.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    log.info(f"Wrote {path}.")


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
    add, positive = flag_adder(parser), number(int, 1)
    add("model", "a model file or a checkpoint; several are compared", metavar="MODEL", nargs="+")
    add("data", "a file or directory, all of which is scored, as whole documents", metavar="DATA", nargs="?")
    add_model_flags(parser, "a training config or a datapack file, for its data")
    add_mismatch_flag(parser, "tokenizer, base_model, stale_data")
    add("--plot", "plot the loss by position, the keys found or the scores, of all models", metavar="FILE")
    add("--rows", "score only the first N rows, of each task and length", type=positive)
    add("--row_scores", "also write each row's score, as JSON Lines", metavar="FILE")
    add("--json", "print the results as JSON", action="store_true")
    add("--log_level", "debug, info, warning or error")

    add = flag_adder(parser, "loss")
    add("--split", "which of a config's rows to score (test, the validation rows)", choices=["test", "train", "all"])
    add("--by_position", "also list the loss by position", action="store_true", default=None)
    add("--window", "predict from at most this many tokens, not the whole document", type=positive)
    add("--stride", "tokens from one window's start to the next (half a window)", type=positive)

    add = flag_adder(parser, "benchmarks")
    add("--lambada", "predict the last word of each passage in RWKV-LM's lambada_test.jsonl", metavar="FILE")
    add("--tasks", "tasks of lm-evaluation-harness, by name or as YAML files", metavar="TASK", nargs="+")
    add("--include_path", "a directory of further tasks, to name in --tasks", metavar="DIR")
    add("--num_fewshot", "examples in a prompt (the task's own)", metavar="N", type=number(int, 0))
    add("--chat", "ask the tasks in the model's chat template", action="store_true", default=None)
    add("--metadata", "settings for tasks that make their own data", metavar="JSON", type=_json_object)
    add("--batch_size", "answers generated at once (64)", metavar="N", type=positive)

    add = flag_adder(parser, "passkey test")
    add("--passkey", "hide a number in filler text, and ask for it at the end", action="store_true")
    add("--lengths", "tokens in the prompt, for RULER too; 4k is 4096 (512 1k 2k 4k 8k)", type=_lengths, nargs="+")
    add("--depths", "where the key lies, from 0, the start, to 100 (0 25 50 75 100)", type=_depths, nargs="+")
    add("--trials", "keys for each length and depth (5)", type=number(int, 1, 10_000))
    add("--seed", "the random seed of the keys (0)", type=SEED)

    add = flag_adder(parser, "speed and memory")
    add("--devices", "split even one document over this many GPUs or processes (1)", type=number(int, 1, 1024))
    add("--precision", "by default the config's; without one, 16 bits on a GPU, else 32", choices=LIGHTNING_NAMES)
    add("--ctx_len", "tokens in each row of a forward pass (1024)", type=number(int, 1, 2**20), default=1024)
    add("--microbatch_size", "batch rows in a forward pass (1 on a CPU, else 8)", type=number(int, 1, 1024))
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
    given = [name for name in chain(*_MODE_FLAGS.values()) if getattr(args, name) is not None]
    ignored = [name for name in given if name not in _MODE_FLAGS[mode]]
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
