"""Training, `generate --chat` and the exported Jinja template write a conversation alike."""

import json
import random

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from infctx.data.formats.template import Template
from infctx.data.metadata import TokenizerMetadata, template_of
from infctx.data.stats import DatasetStats
from infctx.tokenizer import load_tokenizer
from infctx.weights.export.model import chat_form
from tests.chats import CHATML, OTHER_TOOLS, prompts, random_chat
from tests.data.rows import built_in, encoded, options, read, tokenizer_called


def compiled(jinja):
    """With the settings of `transformers`, which is slow to import."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value, **flags: json.dumps(value, ensure_ascii=False, **flags)
    return environment.from_string(jinja)


@pytest.mark.parametrize("keys", [{}, CHATML, OTHER_TOOLS], ids=["default", "chatml", "other"])
def test_random_chats_get_the_same_text_and_tokens(keys):
    world, template = built_in("world"), Template.of("chat", options(**keys))
    form = chat_form(TokenizerMetadata("world", template=template.to_json()), world)
    jinja, exported = compiled(form.jinja), form.tokenizer_from(world)
    chats = [random_chat(random.Random(seed)) for seed in range(40)]
    for chat, row in zip(chats, encoded(chats, world, **keys), strict=True):
        assert jinja.render(**chat) + world.end_text * template.adds_end_token == "".join(world.stream(row.tokens))
        turns, tools = (conversation := read(chat)).turns, conversation.tools
        answers = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
        for answer, (messages, tokens) in zip(answers, prompts(chat, row), strict=True):
            assert template.prompt_tokens(turns[:answer], world, tools) == tokens
            text = jinja.render(messages=messages, tools=chat["tools"], add_generation_prompt=True)
            assert text == "".join(world.stream(tokens))
            # Training keeps a label's line break apart from an answer's first space, as the prompt ends between them.
            if not any(f"assistant\n{space}" in text for space in " \n"):
                assert exported.encode(text) == tokens


@pytest.mark.parametrize(
    ("answer", "token", "stop"), [("Yes.", 261, "\n\n"), ("好。", None, "\n\n"), ("A\n\nB", None, "\n\nUser:")]
)
def test_the_declared_token_and_the_printed_stop_ended_the_replies(answer, token, stop, caplog):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
    encoded([{"messages": turns * 2}], built_in("world"), account := DatasetStats())
    usage = TokenizerMetadata("world", template=template_of(options(), [account]).to_json())
    with caplog.at_level("INFO", "infctx"):
        assert chat_form(usage, built_in("world")).reply_end == token
    assert f"stop at {stop!r}," in caplog.text


def test_a_special_suffix_is_declared_though_the_replies_were_not_counted(tmp_path):
    """As after streaming. llama.cpp leaves such a token out of the text, so no stop text could match it."""
    tokenizer_called("bpe", tmp_path)
    bpe = Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    bpe.add_special_tokens(["</turn>"])
    bpe.save(file)
    usage = TokenizerMetadata(file, template=Template(keys={"chat_suffix": "</turn>"}).to_json())
    assert chat_form(usage, load_tokenizer(file)).reply_end == bpe.token_to_id("</turn>")
