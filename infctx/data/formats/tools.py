"""Tool lists, calls and results in each vendor's form, read into one form."""

import json
import re

from infctx.data.formats.cells import Cells, is_filled, parsed
from infctx.data.formats.rendering import json_text
from infctx.data.formats.turns import Json, ToolCall

TOOL_COLUMNS = ("tools", "functions", "toolconfig")
_WRAPPERS = ("function", "functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_NAMES = ("input_schema", "inputSchema", "parametersJsonSchema")
_ARGUMENT_NAMES = ("arguments", "args", "input", "parameters")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_tools(cells: Cells, name: str) -> list[Json]:
    """Read a list of tools, each as {name, description, parameters}. A description that is not JSON stays text."""
    cell = parsed(cells.get(name))
    if name == "toolconfig" and not (isinstance(cell, dict) and "tools" in cell):
        return []  # Bedrock lists its tools here, and Gemini only settings.
    cells.checked(name, json.dumps(cells.take(name), ensure_ascii=False))
    return _tools(cell)


def _tools(value: Json) -> list[Json]:
    value = parsed(value)
    if not is_filled(value):
        return []
    if isinstance(value, list):
        return [tool for item in value for tool in _tools(item)]
    if not isinstance(value, dict):
        return [value]
    if wrapper := next((key for key in _WRAPPERS if isinstance(value.get(key), dict | list)), None):
        return _tools(value[wrapper])
    tool: dict[str, Json] = {}
    for key, item in value.items():
        if key in _SCHEMA_NAMES or key == "parameters":
            schema = parsed(item)
            tool["parameters"] = schema["json"] if isinstance(schema, dict) and list(schema) == ["json"] else schema
        elif (key, item) != ("type", "function"):
            tool[key] = item
    return [tool]


def read_calls(cells: Cells, name: str) -> list[ToolCall]:
    """Read a field that holds one call or a list of them, as objects or as JSON text."""
    return checked_calls(cells, name, cells.take(name))


def checked_calls(cells: Cells, name: str, value: Json) -> list[ToolCall]:
    cells.checked(name, json.dumps(value, ensure_ascii=False))
    calls = _calls(value)
    if calls is None:
        raise cells.error(
            f"a tool call needs a name and arguments, but one is {str(value)[:60]!r}. Correct it, or convert the rows "
            "with data.row_function."
        )
    return calls


def calls_in_text(text: str) -> tuple[str, list[ToolCall]] | None:
    """Read the text of ShareGPT's function_call turn as reasoning and calls. Return None if it holds anything else."""
    thinking = _THINKING.match(text)
    rest = text[thinking.end() :] if thinking else text
    is_tagged = not _TAGGED_CALL.sub("", rest).strip()
    calls = _calls(_TAGGED_CALL.findall(rest) if is_tagged else rest)
    return (thinking[1] if thinking else "", calls) if calls else None


def _calls(value: Json) -> list[ToolCall] | None:
    value = parsed(value)
    if isinstance(value, list):
        calls: list[ToolCall] = []
        for item in value:
            if (found := _calls(item)) is None:
                return None
            calls += found
        return calls
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        return _calls(value["function"])
    if not isinstance(name := value.get("name"), str) or not name:
        return None
    arguments = next((value[key] for key in _ARGUMENT_NAMES if value.get(key)), None)
    if arguments is None and any(
        is_filled(value[key]) for key in value.keys() - {"name", "type", "id", "call_id", "index"}
    ):
        return None  # The arguments are under a name that is not known.
    return [ToolCall(str(name), parsed(arguments or {}))]


def result_text(value: Json) -> str:
    """Return a tool's result as text. An object becomes JSON, with its numbers as they were typed."""
    return "" if value is None else str(value) if isinstance(value, str) else json_text(value, (", ", ": "))
