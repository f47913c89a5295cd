"""Ollama's Modelfile for a GGUF file. Ollama ignores the Jinja template in that file, and needs one in Go's syntax."""

import logging
import re

from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.template import Template
from infctx.data.formats.types import CHAT, Role, Turn
from infctx.weights.targets import EXPORT_KEY

log = logging.getLogger(__name__)

SUFFIX = ".Modelfile"
_CONTEXT_LENGTH = 65536  # Ollama drops what goes beyond this, though RWKV needs no more memory for more.
_CONTENT, _SYSTEM = "\ue010", "\ue011"
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


def modelfile(gguf_name: str, template: Template | None) -> str:
    lines = [
        f"# {EXPORT_KEY}: exporting again replaces this file, so edit a copy.",
        f'FROM "./{gguf_name}"',
        f'TEMPLATE """{_go_template(template) if template else "{{ .Prompt }}"}"""',
        f"PARAMETER num_ctx {_CONTEXT_LENGTH}",
    ]
    for stop in template.trained_stops() if template else ():
        if _is_writable(stop):
            lines.append(f'PARAMETER stop """{stop}"""')
        else:
            log.warning(f"A Modelfile cannot hold the stop text {stop!r}. Give it to Ollama as options.stop.")
    return "\n".join(lines) + "\n"


def _go_template(template: Template) -> str:
    if not template.has_turns:
        plain = _text(template.prompt_text([Turn.of("user", _CONTENT)]))
        if template.takes_system:
            with_system = _text(template.prompt_text([Turn.of("system", _SYSTEM), Turn.of("user", _CONTENT)]))
            plain = _choice([("$.System", with_system)], plain)
        return _for_each_message(_choice([(_IS_LAST, plain)]))
    label = template.prompt_text([])

    def turn(role: Role) -> str:
        return _text(template.prompt_text([Turn.of(role, _CONTENT)]).removesuffix(label))

    if template.format != CHAT:
        roles: list[Role] = ["system", "user", "assistant"] if template.takes_system else ["user", "assistant"]
        return _for_each_message(_choice([(f'eq .Role "{role}"', turn(role)) for role in roles])) + _text(label)
    style = template.style
    turns = [
        # With tools, the system text is written before the loop.
        ('eq .Role "system"', _choice([("not $.Tools", turn("system"))])),
        ('eq .Role "user"', turn("user")),
        ('eq .Role "tool"', turn("tool")),
        ('eq .Role "assistant"', _answer(style)),
    ]
    return _choice([(".Tools", _tools(style))]) + _for_each_message(_choice(turns)) + _text(label)


def _tools(style: ChatStyle) -> str:
    (opening, closing), (start, between, end) = style.around_tools, style.tool_list
    listed = "{{ range $i, $_ := .Tools }}" + _choice([("$i", _text(between))]) + "{{ json .Function }}{{ end }}"
    heading = _text(style.prefixes["system"]) + _choice([(".System", _text(f"{_SYSTEM}\n"))])
    return heading + _text(opening + start) + listed + _text(end + closing + style.turn_ending)


def _answer(style: ChatStyle) -> str:
    (opening, closing), (comma, colon) = style.around_call, style.json_separators
    call = _text(f'{opening}{{"name"{colon}"') + "{{ .Function.Name }}" + _text(f'"{comma}"arguments"{colon}')
    call += "{{ json .Function.Arguments }}" + _text("}" + closing)
    call += _choice([("ne (len (slice $calls $i)) 1", "\n")])
    # Ollama takes the first text under the first `if .ToolCalls` for the start of a call. Hence $calls elsewhere.
    calls = _choice([(".ToolCalls", "{{ range $i, $_ := $calls }}" + call + "{{ end }}")])
    # A reply that the model wrote has the label's space already.
    space = _choice([('ne (printf "%.1s" .Content) " "', _text(style.after_label("assistant")))])
    gap = _choice([('and $calls (ne .Content "") (ne .Content " ")', "\n")])
    body = "{{ $calls := .ToolCalls }}" + space + _text(_CONTENT) + gap + calls
    return _text(style.label("assistant")) + body + _text(style.turn_ending)


def _for_each_message(body: str) -> str:
    return "{{ range $i, $_ := .Messages }}" + body + "{{ end }}"


def _choice(cases: list[tuple[str, str]], otherwise: str = "") -> str:
    branches = "{{ else ".join(f"if {condition} }}}}{body}" for condition, body in cases)
    return "{{ " + branches + ("{{ else }}" + otherwise if otherwise else "") + "{{ end }}"


def _text(text: str) -> str:
    """Write a text for a Go template within a Modelfile, with the message and the system text in their places."""

    def escaped(match: re.Match[str]) -> str:
        character = match[0]
        if character in (_CONTENT, _SYSTEM):
            return "{{ .Content }}" if character == _CONTENT else "{{ $.System }}"
        return (
            character if character.isprintable() and not character.isascii() else f'{{{{ "\\U{ord(character):08x}" }}}}'
        )

    # These could start an action or end the value, or would be dropped by the Modelfile's parser.
    return re.sub(r'\{(?=\{|\Z|[^ -~\n])|"(?="|\n)|[^ -~\n]', escaped, text)


def _is_writable(text: str) -> bool:
    return '"""' not in text and all(character.isprintable() or character in "\t\n" for character in text)
