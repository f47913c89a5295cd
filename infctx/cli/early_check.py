"""Check the values under `model:` and `data:` without torch, whose import takes seconds."""

import jsonargparse
import yaml

from infctx.cli.parser import ShortErrors
from infctx.config.data import DataOptions
from infctx.config.keys import restore_text
from infctx.config.model import ModelOptions
from infctx.config.yaml_text import set_up_jsonargparse

_SECTIONS = {"model": ModelOptions, "data": DataOptions}
# These only show something, or give a whole section at once.
_LEFT_TO_LIGHTNING = {"-h", "--help", "--print_config", "--model", "--data", "--model.help", "--data.help"}


class _Parser(ShortErrors, jsonargparse.ArgumentParser):
    pass


def check_values(expanded: list[str]) -> None:
    """`expanded` is the result of `expand_configs`."""
    if _LEFT_TO_LIGHTNING & {argument.partition("=")[0] for argument in expanded}:
        return
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=False)
    set_up_jsonargparse()
    parser = _Parser()
    parser.add_argument("--config", action="config")
    for section, options in _SECTIONS.items():
        parser.add_class_arguments(options, section)
    own = [argument for argument in map(_own_part, expanded) if argument]
    parsed = parser.parse_args(own)
    restore_text(parsed.data, own)
    for section, options in _SECTIONS.items():
        options(**parsed[section].as_dict())


def _own_part(argument: str) -> str | None:
    name, _, text = argument.partition("=")
    if name == "--config" and text:
        sections = {key: value for key, value in yaml.safe_load(text).items() if key in _SECTIONS}
        return "--config=" + yaml.safe_dump(sections, default_style='"', sort_keys=False) if sections else None
    return argument if name.startswith(("--model.", "--data.")) else None
