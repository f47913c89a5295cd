"""Read the content of one message: text, reasoning and tool use, as OpenAI, Anthropic, Gemini and others write it."""

import re
from dataclasses import dataclass, field

from infctx.data.formats.cells import Cells, as_json, is_filled, is_trained, parsed
from infctx.data.formats.rendering import json_text
from infctx.data.formats.types import Json, Span, ToolCall
from infctx.data.sources.row import plain

# Each kind of part, by its `type` or, where parts have none, by the name of its one field.
_KINDS = {
    "text": "text input_text output_text refusal summary_text json",
    "reasoning": "thinking reasoning reasoning_text reasoningcontent reasoningtext",
    "call": "tool_use tool_call function_call functioncall tooluse",
    "result": "tool_result tool_response function_call_output function_response functionresponse toolresult",
    "tools": "tools",
    "nothing": "redacted_thinking cachepoint",
}
PART_KINDS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_PAYLOADS = ("text", "value", "content", "output", "response", "summary")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "input_file")

_WRAPPERS = ("function", "functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_ARGUMENT_NAMES = ("arguments", "args", "input", "parameters")
_CALL_METADATA = {"name", "type", "id", "call_id", "index"}
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class Content:
    parts: list[Span] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    has_masked_call: bool = False
    """Whether a call or the reasoning is marked as untrained. Those are masked only with their whole turn."""

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts])

    def add_text(self, text: str, train: bool = True) -> None:
        self.parts.append(Span(f"\n{text}" if self.parts else text, train))

    def add_field(self, cells: Cells, name: str) -> None:
        """Add a field that holds text, a list of texts, or parts."""
        cell = cells.get(name)
        if not isinstance(cell, list) and not (isinstance(cell, dict) and cell.keys() <= {"type", "text", "value"}):
            self.add_text(cells.text(name))
        elif isinstance(cell, list) and all(isinstance(item, str) for item in cell):
            self.add_text(cells.checked(name, "\n".join(cells.take(name))))
        else:
            for part in cells.objects(name, "part"):
                self.add_part(part)

    def add_result(self, cells: Cells, name: str) -> None:
        """Add a field that holds what a tool returned, which may be any JSON value."""
        cell = cells.get(name)
        has_parts = isinstance(cell, list) and cell and all(map(_is_result_part, cell))
        self.results.append(text_of(cells, name) if has_parts else _as_text(cells, name))

    def add_part(self, part: Cells) -> None:
        label = plain(part.text("type")) or part.first(PART_KINDS) or ("text" if "text" in part.names else "")
        kind, payload = PART_KINDS.get(label), part.first((label, *_PAYLOADS))
        if kind is None:
            _skip_or_refuse(part, label)
            return
        train = is_trained(part)
        if kind == "text" and part.first(("thought",)) and part.take("thought") is True:
            kind = "reasoning"
        self.has_masked_call |= not train and kind in ("call", "reasoning")
        if kind == "nothing":
            part.read.update(part.names)
        elif kind == "call" and "name" in part.names:
            call = {name: part.take(name) for name in ("name", "arguments", "args", "input")}
            self.calls += read_calls(part, "name", call)
        elif kind == "result" and payload:
            holder = part.objects(label, "part")[0] if payload == label else part
            self.add_result(holder, holder.first(_PAYLOADS) or "content")
        elif kind == "result":
            self.results.append("")
        elif payload is None:
            if any(is_filled(part.get(name)) for name in part.names if name not in (*part.read, "id", "signature")):
                raise part.unreadable(f"a part needs its content in text or value, but has {list(part.values)}")
        elif kind == "call":
            self.calls += read_calls(part, payload)
        elif kind == "tools":
            self.tools += read_tools(part, payload)
        elif kind == "reasoning":
            inner = Content()
            if isinstance(part.get(payload), dict):
                inner.add_part(part.objects(payload, "part")[0])
            else:
                inner.add_field(part, payload)
            self.reasoning += [*inner.reasoning, *filter(None, [inner.text])]
        else:
            self.add_text(_as_text(part, payload) if label == "json" else part.text(payload), train)


def text_of(cells: Cells, name: str) -> str:
    """Return the text of a field that holds plain text or text parts."""
    content = Content()
    content.add_field(cells, name)
    if content.calls or content.results or content.reasoning or content.tools:
        raise cells.unreadable(f"{cells.called(name)} holds reasoning or tool use, which only a chat's messages can")
    return content.text


def _as_text(cells: Cells, name: str) -> str:
    """Read any JSON value as text, with its numbers as they were typed."""
    value = cells.take(name)
    return cells.checked(name, json_text(value, (", ", ": "))) if isinstance(value, list | dict) else cells.text(name)


def _is_result_part(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    is_text = item.get("type") == "text" and ("text" in item or "value" in item)
    return is_text or item.get("type") in _MEDIA_TYPES or list(item) in (["text"], ["json"])


def _skip_or_refuse(part: Cells, label: str) -> None:
    """Handle a part that is not text, such as an image. It is left out only if the config says so."""
    names = [label] if label else [plain(name) for name, value in part.values.items() if is_filled(parsed(value))]
    if not part.ignored.issuperset(names):
        raise part.error(
            f"there is {', '.join(map(repr, names))}, but only text can be trained. Drop such rows with "
            f"data.row_function. Or, to train them without such parts, {part.ignoring(*names)}"
        )
    part.read.update(part.names.keys() - {label})


def read_tools(cells: Cells, name: str) -> list[Json]:
    """Read a list of tools, each as {name, description, parameters}. A description that is not JSON stays text."""
    cell = parsed(cells.get(name))
    if name == "toolconfig" and not (isinstance(cell, dict) and "tools" in cell):
        return []  # Bedrock lists its tools here, and Gemini only settings.
    cells.checked(name, as_json(cells.take(name)))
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
        if key in _SCHEMA_NAMES:
            schema = parsed(item)
            tool["parameters"] = schema["json"] if isinstance(schema, dict) and list(schema) == ["json"] else schema
        elif (key, item) != ("type", "function"):
            tool[key] = item
    return [tool]


def read_calls(cells: Cells, name: str, value: Json = None) -> list[ToolCall]:
    """Read one call or a list of them, as objects or as JSON text, from `value` or else from the field `name`."""
    value = value or cells.take(name)
    cells.checked(name, as_json(value))
    if None in (calls := _calls(value)):
        raise cells.unreadable(f"a tool call needs a name and arguments, but one is {str(value)[:60]!r}")
    return [*filter(None, calls)]


def calls_in_text(text: str) -> Content | None:
    """Read the text of ShareGPT's function_call turn as reasoning and calls. Return None if it holds anything else."""
    thinking = _THINKING.match(text)
    rest, reasoning = (text[thinking.end() :], thinking[1]) if thinking else (text, "")
    calls = _calls(rest if _TAGGED_CALL.sub("", rest).strip() else _TAGGED_CALL.findall(rest))
    if not calls or None in calls:
        return None
    return Content(reasoning=[reasoning] if reasoning else [], calls=[*filter(None, calls)])


def _calls(value: Json) -> list[ToolCall | None]:
    """Return the calls at any depth, with None for anything else."""
    value = parsed(value)
    if isinstance(value, list):
        return [call for item in value for call in _calls(item)]
    if not isinstance(value, dict):
        return [None]
    if isinstance(value.get("function"), dict):
        return _calls(value["function"])
    name, arguments = value.get("name"), next(filter(None, map(value.get, _ARGUMENT_NAMES)), {})
    hides_arguments = not arguments and any(is_filled(value[key]) for key in value.keys() - _CALL_METADATA)
    return [ToolCall(str(name), parsed(arguments)) if name and isinstance(name, str) and not hides_arguments else None]
