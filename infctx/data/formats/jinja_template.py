"""The chat template in Jinja, which is how `transformers` and llama.cpp take one. It mirrors `rendering.py`."""

import json
from pathlib import Path

from infctx.data.formats.rendering import ChatStyle

# What `str.strip` removes beyond ASCII, such as the ideographic space that indents Chinese text.
_OTHER_SPACES = [chr(code) for code in range(0x80, 0x3001) if chr(code).isspace()]


def jinja_template(style: ChatStyle, add_end_token: bool = True, end_text: str = "") -> str:
    """The style's texts as variables, followed by chat.jinja. `end_text` is the text of a declared end token."""
    values = {
        **{f"{role}_prefix": prefix for role, prefix in style.prefixes.items() if role != "assistant"},
        "answer_label": style.label("assistant"),
        "answer_space": style.after_label("assistant"),
        "suffix": style.suffix,
        "separator": style.separator,
        "last_separator": "" if add_end_token else style.separator,
        "cleans_prompts": style.cleans_prompts,
        "other_spaces": _OTHER_SPACES,
        "around_tools": style.around_tools,
        "around_call": style.around_call,
        "before_first_call": style.before_first_call,
        "unwraps_tools": style.unwraps_tools,
        "tool_list": style.tool_list,
        "separators": style.json_separators,
        "end_text": end_text,
    }
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in values.items()]
    return "".join(lines) + Path(__file__).with_name("chat.jinja").read_text("utf-8")
