"""Read the content of one message: text, reasoning and tool use, as OpenAI, Anthropic, Gemini and others write it."""

import json
import re
from dataclasses import dataclass, field

from infctx.data.formats.cells import Cells, is_filled, parsed, plain
from infctx.data.formats.flags import ignoring, is_trained
from infctx.data.formats.rendering import json_text
from infctx.data.formats.types import Json, Part, ToolCall

# Each kind of part, by its `type` or, where parts have none, by the name of its one field.
_KINDS = {
    "text": ("text", "input_text", "output_text", "refusal", "summary_text", "json"),
    "reasoning": ("thinking", "reasoning", "reasoning_text", "reasoningcontent", "reasoningtext"),
    "call": ("tool_use", "tool_call", "function_call", "functioncall", "tooluse"),
    "result": (
        *("tool_result", "tool_response", "function_call_output", "function_response"),
        *("functionresponse", "toolresult"),
    ),
    "tools": ("tools",),
    "nothing": ("redacted_thinking", "cachepoint"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
_PAYLOADS = ("text", "value", "content", "output", "response", "summary")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "input_file")

TOOL_COLUMNS = ("tools", "functions", "toolconfig")
_WRAPPERS = ("function", "functionDeclarations", "function_declarations", "toolSpec", "tools")
_SCHEMA_NAMES = ("input_schema", "inputSchema", "parametersJsonSchema")
_ARGUMENT_NAMES = ("arguments", "args", "input", "parameters")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    has_masked_call: bool = False
    """Whether a call or the reasoning is marked as untrained. Those are masked only with their whole turn."""

    def add_text(self, text: str, train: bool = True) -> None:
        self.parts.append(Part(f"\n{text}" if self.parts else text, train))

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
        if isinstance(cell, list) and cell and all(map(_is_result_part, cell)):
            self.results.append(text_of(cells, name))
        else:
            self.results.append(cells.checked(name, result_text(cells.take(name))))

    def add_part(self, part: Cells) -> None:
        label = plain(part.text("type")) or part.first(_KIND_OF) or ("text" if "text" in part.names else "")
        kind, payload = _KIND_OF.get(label), part.first((label, *_PAYLOADS))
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
            self.calls += checked_calls(part, "name", call)
        elif payload is None:
            if kind == "result":
                self.results.append("")
            elif any(is_filled(part.get(name)) for name in part.names if name not in (*part.read, "id", "signature")):
                raise part.error(
                    f"the fields are {list(part.values)}, but a part needs its content in text or value. Convert the "
                    "rows with data.row_function."
                )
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
        elif kind == "result":
            holder = part.objects(payload, "part")[0] if payload == label else part
            self.add_result(holder, holder.first(_PAYLOADS) or "content")
        elif label == "json":
            self.add_text(part.checked(payload, result_text(part.take(payload))), train)
        else:
            self.add_text(part.text(payload), train)

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts])


def text_of(cells: Cells, name: str) -> str:
    """Return the text of a field that holds plain text or text parts."""
    content = Content()
    content.add_field(cells, name)
    if content.calls or content.results or content.reasoning or content.tools:
        raise cells.error(
            f"{cells.called(name)} holds reasoning or tool use where only text can be read. Convert the rows to chats "
            "in messages with data.row_function."
        )
    return content.text


def is_part_type(value: object) -> bool:
    return isinstance(value, str) and plain(value) in _KIND_OF


def _is_result_part(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    is_text = item.get("type") == "text" and ("text" in item or "value" in item)
    return is_text or item.get("type") in _MEDIA_TYPES or list(item) in (["text"], ["json"])


def _skip_or_refuse(part: Cells, label: str) -> None:
    """Handle a part that is not text, such as an image. It is left out only if the config says so."""
    filled = [plain(name) for name, value in part.values.items() if is_filled(parsed(value))]
    names = [label] if label else filled
    if not part.ignored.issuperset(names):
        raise part.error(
            f"there is {', '.join(map(repr, names))}, but only text can be trained. Drop such rows with "
            f"data.row_function. Or, to train them without such parts, add this under data:\n"
            f"  {ignoring(part, *names)}"
        )
    part.read.update(name for name in part.names if name != label)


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
