"""The chat format of training as a Jinja template, which is how `transformers` and llama.cpp take one."""

import json
from collections.abc import Mapping
from typing import Any

from infctx.data.formats.spans import unescape
from infctx.options.data_format import CHAT_ROLES, ChatOptions

_CLEANED = r"""text.replace("\r\n", "\n").split("\n") | reject("equalto", "") | join("\n") | trim"""


def jinja_template(keys: Mapping[str, Any]) -> str:
    """From the `chat_*` keys among these; the others have their defaults. Tool calls are not written out."""
    options = ChatOptions(**{key: value for key, value in keys.items() if key.startswith("chat_")})
    prefixes = {role: unescape(getattr(options, f"chat_{role}_prefix")) for role in CHAT_ROLES}
    answer_prefix = prefixes.pop("assistant")
    label, user_prefix = answer_prefix.removesuffix(" "), prefixes.pop("user")
    prefixes["developer"] = prefixes["system"]
    separator = _printed(unescape(options.chat_separator))
    prompt_text = f"{{{{ {_CLEANED if options.chat_clean_prompts else 'text'} }}}}"
    return "".join(
        [
            '{% for message in messages %}{% set text = message["content"] or "" %}',
            f"{{% if not loop.first %}}{separator}{{% endif %}}",
            f'{{% if message["role"] == "assistant" %}}{_printed(label)}',
            # A reply that the model wrote starts with the label's space already.
            f'{{% if not text.startswith(" ") %}}{_printed(answer_prefix[len(label) :])}{{% endif %}}{{{{ text }}}}',
            *(
                f'{{% elif message["role"] == "{role}" %}}{_printed(prefix)}{prompt_text}'
                for role, prefix in prefixes.items()
            ),
            f"{{% else %}}{_printed(user_prefix)}{prompt_text}{{% endif %}}",
            f"{_printed(unescape(options.chat_suffix))}{{% endfor %}}",
            f"{{% if add_generation_prompt %}}{{% if messages %}}{separator}{{% endif %}}",
            f"{_printed(label)}{{% endif %}}",
        ]
    )


def _printed(text: str) -> str:
    """As a string literal, so that braces in a label stay text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
