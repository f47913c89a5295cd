"""Random conversations in OpenAI's layout, with everything that a chat template must write."""

import json

from tests.data.rows import random_text

CHATML = {f"chat_{role}_prefix": f"<|im_start|>{role}\\n" for role in ("system", "user", "assistant", "tool")}
CHATML |= {"chat_suffix": "<|im_end|>", "chat_separator": "\\n"}
OTHER_TOOLS = {"chat_call_prefix": "<tool_call>\\n", "chat_call_suffix": "\\n</tool_call>", "chat_compact_tools": False}
OTHER_TOOLS |= {"chat_clean_prompts": False, "chat_user_prefix": "问: ", "add_end_token": False}
_AWKWARD = ['"', "\\", "\\n", "\\u0041", "/", "\r\n", "\t", "{{ a }}", ", ", "<b>&", "<|endoftext|>"]


def _text(rng):
    middle = rng.choice(["x", "x", "你好。\n\n再见。", rng.choice(_AWKWARD) + "x"])
    indent, end = rng.choices(["", "", "", "\u3000\u3000", "\xa0"], k=2)
    return indent + random_text(rng, 2) + middle + random_text(rng, 2) + end


def _content(rng):
    if rng.random() < 0.7:
        return _text(rng)
    return [{"type": "text", "text": _text(rng)} for _ in range(rng.randint(1, 3))]


def _call(rng):
    values = [_text(rng), rng.randint(-9, 99), 0.25, True, None, [1, _text(rng)], {"b": {}, "a": []}]
    arguments = {name: rng.choice(values) for name in rng.sample(["z", "城市", "a"], rng.randint(0, 3))}
    if rng.random() < 0.5:
        arguments = json.dumps(arguments, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
    return {"id": "call", "type": "function", "function": {"name": rng.choice("fg"), "arguments": arguments}}


def _answer(rng, content):
    reasoning = {"reasoning_content": _text(rng)} if rng.random() < 0.3 else {}
    if reasoning and isinstance(content, str) and rng.random() < 0.3:
        content = f"<think>{reasoning['reasoning_content'].strip()}</think>{content}"
    return {"role": "assistant", "content": content, **reasoning}


def random_chat(rng):
    """A row with `messages` and `tools`."""
    schema = {"type": "object", "properties": {"z": {"type": "string", "description": _text(rng)}}}
    functions = [{"name": name, "description": _text(rng), "parameters": schema} for name in "fg"[: rng.randint(0, 2)]]
    messages = [{"role": "system", "content": _content(rng)}] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": _content(rng)})
        if functions and rng.random() < 0.7:
            calls = [_call(rng) for _ in range(rng.randint(1, 2))]
            messages.append(_answer(rng, rng.choice([None, "", _text(rng)])))
            if rng.random() < 0.3:
                messages.append({"role": "assistant", "content": None})
            messages[-1]["tool_calls"] = calls
            messages += [{"role": "tool", "tool_call_id": "call", "content": _content(rng)} for _ in calls]
        messages.append(_answer(rng, _content(rng)))
    return {"messages": messages, "tools": [{"type": "function", "function": function} for function in functions]}


def prompts(chat, row):
    """For each answer: the messages before it, and the tokens that training has before it."""
    roles = [message["role"] for message in chat["messages"]]
    answers = [number for number in range(1, len(roles)) if roles[number] == "assistant" != roles[number - 1]]
    starts = [index for index in range(1, len(row.mask)) if row.mask[index] > row.mask[index - 1]]
    return [(chat["messages"][:n], row.tokens[:start].tolist()) for n, start in zip(answers, starts, strict=True)]
