"""Write RWKV-6 and 7 as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import importlib.util
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.template import Template
from infctx.data.formats.types import CHAT, Role, Turn
from infctx.errors import UserError
from infctx.files import atomic_file, writing
from infctx.model.spec import ModelSpec
from infctx.tokenizer.convert import ChatForm, GgufVocabulary, gguf_vocabulary
from infctx.weights.export.model import ModelExport, chat_form, exported_template
from infctx.weights.write import EXPORT_KEY, EXPORT_VERSION, check_file_target

if TYPE_CHECKING:
    from gguf import GGUFWriter

log = logging.getLogger(__name__)

_CONTEXT_LENGTH = 2**20  # llama.cpp wants a limit, which RWKV does not have.
_OUTSIDE_BLOCKS = {"emb": "token_embd", "blocks.0.ln0": "token_embd_norm", "ln_out": "output_norm", "head": "output"}
# Any other part of att or ffn keeps its name, behind time_mix_ or channel_mix_ and without its own time_.
_RENAMED = {
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "att.ln_x": "time_mix_ln",
    "att.time_maa_x": "time_mix_lerp_x",
    "att.time_maa_w1": "time_mix_w1",
    "att.time_maa_w2": "time_mix_w2",
    "att.time_faaaa": "time_mix_first",
    "ffn.time_maa_k": "channel_mix_lerp_k",
    "ffn.time_maa_r": "channel_mix_lerp_r",
    "ffn.x_k": "channel_mix_lerp_k",
}
_LERPS = {"v6": [f"att.time_maa_{c}" for c in "wkvrg"], "v7": [f"att.x_{c}" for c in "rwkvag"]}

_MODELFILE = ".Modelfile"
_OLLAMA_CONTEXT = 65536  # Ollama drops what goes beyond this, though RWKV needs no more memory for more.
_CONTENT, _SYSTEM = "\ue010", "\ue011"
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


def write_gguf(export: ModelExport) -> None:
    spec, path = export.spec, export.path
    if importlib.util.find_spec("gguf") is None:
        raise UserError("--format gguf needs a package that is missing. Run `pip install gguf`.")
    import gguf

    export.require_equal_widths("llama.cpp")
    if spec.head_size not in (64, 128):
        if spec.arch == "v7":  # Its CPU kernel steps through a head by up to 64 floats, past the end of a shorter one.
            raise export.refuse("llama.cpp", f"heads of {spec.head_size}: it needs a head size of 64 or 128")
        log.warning(f"llama.cpp's GPU kernels do not take the head size {spec.head_size}. Run this file on the CPU.")
    if (tokenizer := export.tokenizer()) is None:
        raise UserError(
            f"A GGUF file needs the tokenizer, and a vocabulary of {spec.vocab_size:,} tokens does not tell which "
            "it is. Name it with --tokenizer."
        )
    chat = chat_form(export.recorded, tokenizer, follow_converter=export.recorded.tokenizer is None)
    vocabulary = gguf_vocabulary(tokenizer, spec.vocab_size, chat)
    for_ollama = path.with_name(path.name.removesuffix(".gguf") + _MODELFILE)
    check_file_target(for_ollama, export.inputs, _MODELFILE, force=export.force)
    file_type = "MOSTLY_BF16" if export.dtype == torch.bfloat16 else "ALL_F32"
    architecture = f"rwkv{spec.arch[1:]}"
    with writing(path), atomic_file(path) as staged, closing(gguf.GGUFWriter(staged, architecture)) as writer:
        writer.add_uint32(f"{EXPORT_KEY}.format_version", EXPORT_VERSION)
        writer.add_name(path.stem.encode(errors="replace").decode())
        writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if export.is_quantized else file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_sizes(writer, spec)
        _add_vocabulary(writer, vocabulary, chat)
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        for name, tensor, is_large in _tensors(export):
            if export.is_quantized and is_large and tensor.shape[1] % gguf.GGML_QUANT_SIZES[q8_0][0] == 0:
                writer.add_tensor(name, gguf.quantize(tensor.numpy(), q8_0), raw_dtype=q8_0)
            elif tensor.dtype == torch.bfloat16:
                writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    template = exported_template(export.recorded, tokenizer)
    with writing(for_ollama), atomic_file(for_ollama) as staged:
        staged.write_bytes(_modelfile(path.name, template).encode(errors="replace"))
    if chat and template:  # A GGUF file has no place for a stop text.
        escapes = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
        stops = [word for stop in template.trained_stops() for word in ("-r", stop.translate(escapes))]
        log.info(f"For llama.cpp: {shlex.join(['llama-cli', '-m', str(path), *stops])}")
    log.info(f"For Ollama: ollama create NAME -f {shlex.quote(str(for_ollama))}")


def gguf_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    import gguf

    return {tensor.name: tuple(tensor.shape.tolist()[::-1]) for tensor in gguf.GGUFReader(path).tensors}


def _add_sizes(writer: "GGUFWriter", spec: ModelSpec) -> None:
    writer.add_context_length(_CONTEXT_LENGTH)
    writer.add_block_count(spec.n_layer)
    writer.add_embedding_length(spec.n_embd)
    writer.add_feed_forward_length(spec.dim_ffn)
    writer.add_wkv_head_size(spec.head_size)
    writer.add_head_count(0)  # These are attention heads, which RWKV does not have.
    writer.add_layer_norm_eps(1e-5)
    if spec.arch == "v6":
        writer.add_rescale_every_n_layers(0)
        writer.add_time_mix_extra_dim(spec.ranks["time_maa"])
        writer.add_time_decay_extra_dim(spec.ranks["time_decay"])
    else:
        writer.add_decay_lora_rank(spec.ranks["w"])
        writer.add_iclr_lora_rank(spec.ranks["a"])
        writer.add_value_residual_mix_lora_rank(spec.ranks.get("v", spec.ranks["a"]))
        writer.add_gate_lora_rank(spec.ranks["g"])


def _add_vocabulary(writer: "GGUFWriter", vocabulary: GgufVocabulary, chat: ChatForm | None) -> None:
    import gguf

    writer.add_tokenizer_model(vocabulary.model)
    if vocabulary.model == "gpt2":
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges(vocabulary.merges)
    writer.add_token_list([text for text, _ in vocabulary.tokens])
    writer.add_token_types([gguf.TokenType[kind] for _, kind in vocabulary.tokens])
    writer.add_bos_token_id(vocabulary.end_token)
    writer.add_eos_token_id(vocabulary.end_token)
    writer.add_add_bos_token(False)
    if chat:
        writer.add_chat_template(chat.jinja)
        if chat.reply_end is not None:
            writer.add_eot_token_id(chat.reply_end)


def _tensors(export: ModelExport) -> Iterator[tuple[str, Tensor, bool]]:
    """Read the tensors one at a time. Yield each under llama.cpp's name, in its shape, and whether it is large."""
    spec, sources = export.spec, {name: name for name in export.shapes}
    # RWKV-7 has no use for these, but llama.cpp requires them, in the shapes of a0, a1 and a2.
    unused = {f"blocks.0.att.v{part}": f"blocks.0.att.a{part}" for part in range(3)} if spec.arch == "v7" else {}
    for layer in range(spec.n_layer):
        lerps = [export.tensor(sources.pop(f"blocks.{layer}.{name}"), torch.float32) for name in _LERPS[spec.arch]]
        yield f"blk.{layer}.time_mix_lerp_fused.weight", torch.stack(lerps), False
    for name, source in (sources | unused).items():
        # llama.cpp takes 16 bits only for matrices. The low-rank ones, which its quantizer skips, stay in fp32 too.
        is_large = name.endswith(".weight") and len(export.shapes[source]) == 2
        tensor = export.tensor(source, export.dtype if is_large else torch.float32)
        if name.endswith(("1", "2")):  # RWKV's own matrices multiply from the right.
            tensor = tensor.mT
        elif not name.endswith((".weight", "time_faaaa")):
            tensor = tensor.flatten()
        yield _gguf_name(name), tensor.zero_() if name in unused else tensor, is_large


def _gguf_name(name: str) -> str:
    part, kind = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
    if part in _OUTSIDE_BLOCKS:
        return f"{_OUTSIDE_BLOCKS[part]}.{kind}"
    _, layer, part = part.split(".", 2)
    usual = re.sub(r"att\.(time_)?", "time_mix_", part).replace("ffn.", "channel_mix_")
    return f"blk.{layer}.{_RENAMED.get(part, usual)}.{kind}"


def _modelfile(gguf_name: str, template: Template | None) -> str:
    """Ollama ignores the Jinja template in the GGUF file, and needs one in Go's syntax."""
    lines = [
        f"# {EXPORT_KEY}: exporting again replaces this file, so edit a copy.",
        f'FROM "./{gguf_name}"',
        f'TEMPLATE """{_go_template(template) if template else "{{ .Prompt }}"}"""',
        f"PARAMETER num_ctx {_OLLAMA_CONTEXT}",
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
