"""Exported folders in `transformers` and in rwkv7-hf, which shares fla's layout; and their folders in infctx."""

from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import infctx
from infctx import UserError
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import TokenizerMetadata
from infctx.tokenizer import load_tokenizer
from infctx.weights.metadata import write_metadata
from tests.weights.exports import CHAT, TEXTS, TOKENS, assert_same_logits, export, logits_of, make, make_answering

pytestmark = pytest.mark.slow


def loaded(kind, folder="out"):
    model, account = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(account.values())
    return model


def test_rwkv4_has_equal_logits_and_greedy_tokens():
    from transformers import AutoModelForCausalLM

    model = make("v4", n_layer=7, dim_ffn=40, vocab_size=256)  # By default, transformers rescales after six layers.
    export("model.pth out fp32 --format hf")
    theirs = loaded(AutoModelForCausalLM)
    assert_same_logits(logits_of(theirs), logits_of(model))
    tokens = theirs.generate(TOKENS[:1], max_new_tokens=8, do_sample=False)
    assert torch.equal(logits_of(model, tokens)[0, 10:-1].argmax(-1), tokens[0, 11:])
    export("model.pth out --format hf")
    assert loaded(AutoModelForCausalLM).dtype == torch.bfloat16


def test_the_trained_rwkv4(assets):
    from transformers import pipeline

    export(f"{assets}/models/v4.pth out fp32 --format hf")
    (result,) = pipeline("text-generation", "out")("This is", max_new_tokens=20, do_sample=False)
    tokens = torch.tensor([list(result["generated_text"].encode())])
    assert tokens.shape == (1, 27)
    assert torch.equal(logits_of(f"{assets}/models/v4.pth", tokens)[0, 6:-1].argmax(-1), tokens[0, 7:])


@pytest.mark.parametrize(("ends_reply", "reply"), [(True, " Yes\n\n"), (False, " Yes\n\nUser: Yes")])
def test_a_reply_ends_as_it_did_in_training(capsys, ends_reply, reply):
    from transformers import pipeline

    make_answering("v4")
    write_metadata(
        TokenizerMetadata("world", template={"separator_ends_reply": ends_reply, "format": "chat"}), "model.pth"
    )
    export("model.pth out fp32 --format hf")
    stop = "\n\n" if ends_reply else "\n\nUser:"
    assert f"stop at {stop!r}," in capsys.readouterr().err
    chat = pipeline("text-generation", "out")
    (result,) = chat(CHAT, max_new_tokens=5, do_sample=False)
    assert result["generated_text"][-1]["content"] == reply
    history = chat.tokenizer.apply_chat_template(result["generated_text"][-3:], tokenize=False)
    assert history == "Assistant: One.\n\nTwo.\n\nUser: More\n\nAssistant:" + reply.rstrip()


def test_a_sharded_directory_from_transformers_and_a_pickled_one():
    from transformers import RwkvConfig, RwkvForCausalLM

    torch.manual_seed(0)
    theirs = RwkvForCausalLM(RwkvConfig(vocab_size=50, hidden_size=16, num_hidden_layers=3)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained("sharded", max_shard_size="20KB")
    theirs.config.save_pretrained("pickled")
    torch.save(theirs.state_dict(), "pickled/pytorch_model.bin")
    for folder in ("sharded", "pickled"):
        assert_same_logits(logits_of(folder), logits_of(theirs))
    max(Path("sharded").glob("model-*")).unlink()
    with pytest.raises(UserError, match="incomplete"):
        infctx.load_model("sharded")


@pytest.mark.parametrize("head_size", [8, 64])
def test_rwkv7_in_fla_s_layout_both_ways(head_size):
    from rwkv7_hf import RWKV7ForCausalLM

    model = make("v7", n_embd=64, head_size=head_size, dim_ffn=100, quiet_heads=True)
    export("model.pth out fp32 --format fla")
    theirs = loaded(RWKV7ForCausalLM)
    assert_same_logits(logits_of(theirs), logits_of(model))
    for parameter in theirs.parameters():
        parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained("trained", max_shard_size="100KB")
    assert_same_logits(logits_of("trained"), logits_of(theirs))


@pytest.mark.parametrize(("name", "size"), [("bytes", 256), ("world", 65536), ("openai-community/gpt2", 50304)])
def test_the_directorys_tokenizer_gives_the_same_tokens(name, size):
    from transformers import AutoTokenizer

    try:
        ours = load_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))
    make("v4", n_embd=8, vocab_size=size)
    export(f"model.pth out --format hf --tokenizer {name}")
    theirs = AutoTokenizer.from_pretrained("out")
    assert (theirs.eos_token_id, len(theirs)) == (ours.end_token, ours.vocab_size)
    every_token = "".join(ours.stream(range(ours.vocab_size)))
    assert theirs.encode(every_token) == ours.encode(every_token)

    @given(st.lists(st.sampled_from(TEXTS) | st.text()).map("".join))
    @settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
    def same_tokens(text):
        assert theirs.encode(text) == ours.encode(text)
        assert theirs.decode(ours.encode(text)) == text

    same_tokens()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"chat_user_prefix": '{% "Q" %}\\n', "chat_assistant_prefix": "答:", "chat_suffix": "</s>"},
        {"chat_separator": "\\t", "chat_clean_prompts": False},
    ],
)
def test_the_chat_template_prompts_as_training_did(keys):
    from transformers import AutoTokenizer

    make("v4", vocab_size=256)
    write_metadata(TokenizerMetadata("bytes", template=Template(keys=keys).to_json()), "model.pth")
    export("model.pth out --format hf")
    chat = [*CHAT, {"role": "tool", "content": "42"}]
    prompt = AutoTokenizer.from_pretrained("out").apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    turns = [Turn.of(turn["role"], turn["content"]) for turn in chat]
    assert prompt == bytes(Template(keys=keys).prompt_tokens(turns, load_tokenizer("bytes"))).decode()
