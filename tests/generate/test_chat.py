"""generate --chat, its choice of tokenizer and base, and the samples at each validation."""

import io
import json
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from infctx import load_model
from infctx.api import TextModel, generate
from infctx.cli import main
from infctx.console import printable
from infctx.data.formats.template import Template
from infctx.errors import UserError
from infctx.generate import TextGenerator, sampler
from infctx.generate.chat import Conversation, Prompter
from infctx.weights.metadata import TokenizerMetadata, read_metadata, write_metadata
from infctx.weights.read import read_checkpoint
from tests.data.rows import built_in, encoded
from tests.models import random_model, relative_error
from tests.project import largest_difference

KEYS = {"chat_user_prefix": "Q> ", "chat_assistant_prefix": "A> ", "chat_suffix": "</s>", "chat_separator": "\n"}
PROMPTS = ["Who: you?", "007"]


def messages(*texts):
    roles = ["system"] * (len(texts) % 2) + ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


@pytest.fixture
def project(project):
    project.use_model("v7", vocab_size=256)
    Path("chats.jsonl").write_text("".join(json.dumps(messages(f"Hi {n}", "Hello")) + "\n" for n in range(13)))
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "chats.jsonl", **KEYS}
    project.config["model"] |= {"lr_init": 1e-2, "adam_eps": 1e-8, "dropout": 0.1}
    return project


@pytest.fixture
def generated(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["generate", *map(str, arguments)])
        return capsys.readouterr()

    return run


@pytest.fixture
def script(monkeypatch):
    """Has the model write these bytes. Returns a list, to which each prompt that it is given is added."""
    prompts, tokens_after = [], TextGenerator.tokens_after

    def start(text):
        tokens = iter(text.encode())
        monkeypatch.setattr("infctx.generate.sample_token", lambda *_: next(tokens))
        monkeypatch.setattr(
            TextGenerator, "tokens_after", lambda *a: prompts.append(bytes(a[1]).decode()) or tokens_after(*a)
        )
        prompts.clear()
        return prompts

    return start


def test_every_reply_follows_the_state_that_training_has_there():
    """Though the first is drawn in other tokens than training's, and the second never reaches its end."""
    world, model, seen = built_in("world"), random_model("v7", n_embd=8, vocab_size=65536).eval(), []
    drawn = iter(
        [token for piece in (" Hel", "lo", "。\n", "\n", "User:", " a", "b", "\0") for token in world.encode(piece)]
    )

    def choose(logits):
        seen.append(logits)
        return next(drawn)

    conversation, firsts, texts = (
        Conversation(TextGenerator(model, world, choose, chunk=5), Prompter(system="Be\n\nbrief")),
        [],
        [],
    )
    for message, limit in ((" Hi\r\n", 99), ("And?", 2), ("好", 1)):
        firsts.append(len(seen))
        texts += [message, "".join(conversation.reply(message, limit))]
    assert texts[1:4:2] == ["Hello。", "ab"]
    (row,) = encoded([messages("Be\n\nbrief", *texts[:-1], "Last")], world)
    starts = [index for index in range(1, len(row.mask)) if row.mask[index] > row.mask[index - 1]]
    expected = model(torch.tensor(row.tokens[None]).long())[0][0, :, : world.vocab_size]
    for first, start in zip(firsts, starts, strict=True):
        assert relative_error(seen[first], expected[start - 1]) < 1e-5


def test_a_chat_in_the_recorded_template(project, generated, script, monkeypatch):
    project.fit("--trainer.max_steps=1")
    main(["export", str(project.last_checkpoint), "out.pth"])
    for model in (project.last_checkpoint, "out.pth"):
        prompts = script(" One</s> Two\n\n2\0")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Hé\r\n\n/new\n".encode())))
        output = generated(model, "--chat", "--system=Be brief")
        assert output.out == "One\nTwo\n\n2\n"
        assert r"'System: SYSTEM</s>\nQ> MESSAGE</s>\nA>'" in output.err
        assert prompts[1] == prompts[0] + " One</s>\nQ> /new</s>\nA>"
        assert prompts[0] == "System: Be brief</s>\nQ> Hé</s>\nA>"

    prompts = script(" a\0 bcd")
    assert "standard one is used" in generated("model.pth", "--chat", "--prompt=Hi").err
    assert "cut off" in generated("model.pth", "--chat", "--prompt=Hi", "-c", "config.yml", "--max_tokens=3").err
    assert prompts == ["User: Hi\n\nAssistant:", "Q> Hi</s>\nA>"]


def test_from_python(project, generated, script):
    write_metadata(TokenizerMetadata("bytes", template=Template(keys=KEYS).to_json()), "model.pth")
    printed = generated("model.pth", "--prompt=a", "--seed=1", "--max_tokens=9").out
    assert f"a{generate('model.pth', 'a', seed=1, max_tokens=9)}\n" == printed
    model, prompts = TextModel("model.pth"), script(" Three</s>")
    assert model.generate(messages("Be brief", "One", "Two", "And?", "")["messages"][:-1]) == "Three"
    assert prompts == ["System: Be brief</s>\nQ> One</s>\nA> Two</s>\nQ> And?</s>\nA>"]
    for mistake in ([], ["Hi"], [{"role": "bot", "content": "Hi"}], messages("One", "Two")["messages"]):
        with pytest.raises(UserError, match="role"):
            model.generate(mistake)
    with pytest.raises(UserError, match="top_p"):
        model.generate("a", top_p=2)


def test_a_chat_at_a_terminal(project, generated, script, monkeypatch):
    typed = ["one\\", "two", "", "/new", "\udcff", "stopped", "dropped\\", KeyboardInterrupt, "three", EOFError]
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=typed))
    monkeypatch.setattr("sys.stdin", mock.Mock())
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    prompts = script("")
    draws = mock.Mock(side_effect=[27, 0, 97, KeyboardInterrupt, 98, 0])
    monkeypatch.setattr("infctx.generate.sample_token", draws)
    output = generated("model.pth", "--chat")
    assert output.out.split() == ["\\x1b", "a", "b"]
    assert "not text in UTF-8" in output.err
    assert prompts == [f"User: {text}\n\nAssistant:" for text in ("one\ntwo", "stopped", "three")]


def test_thinking_tools_and_commands_at_a_terminal(project, generated, script, monkeypatch):
    write_metadata(TokenizerMetadata("bytes", template=Template(separator_ends_reply=True).to_json()), "model.pth")
    Path("tools.json").write_text('[{"name": "add"}]')
    typed = ["/help", "Add", "/think off", "/result 3", "/thnik", "/think auto", "/new", "//usr", "/exit"]
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=typed))
    monkeypatch.setattr("sys.stdin", mock.Mock())
    prompts = script(">So.\n\nYes.</think>\nCall\n\nUser:>\n\n> Three\0 Fine\n\n")
    output = generated("model.pth", "--chat", "--think=on", "--tools=tools.json").out
    assert output.count("/think on|off|auto") == 2
    assert "\n<think>So.\n\nYes.</think>\nCall\n\n\n> Three\n" in output
    assert output.endswith("\nFine\n\n")
    system = 'System: Tools:\n[\n{"name":"add"}\n]\nReturn only a JSON function call.\n\n'
    assert prompts == [
        first := f"{system}User: Add\n\nAssistant: <think",
        f"{first}>So.\n\nYes.</think>\nCall\n\nUser: Function output:\n3\n\nAssistant: <think></think",
        f"{system}User: /usr\n\nAssistant:",
    ]


def test_what_the_output_cannot_encode_is_spelt_out(project, generated, script):
    project.config["model"] |= {"sample_prompts": ["é"]}
    script(" 好\0好\0")
    with mock.patch("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True)):
        project.fit("--trainer.max_steps=1")
        generated("model.pth", "--prompt=a")
        assert rb"Reply:  \u597d" in written.getvalue()
        assert written.getvalue().endswith(rb"a\u597d" + b"\n")
    assert "Prompt: é\n  Reply:  好" in (project.run_folder / "samples.txt").read_text("utf-8")


def test_a_model_that_computes_nan_is_refused():
    with pytest.raises(UserError, match="NaN"):
        sampler(0, 1, 0)(torch.tensor([1, torch.nan]))


def test_the_recorded_tokenizer_is_the_default(project, generated, refusal):
    project.use_model("v7", vocab_size=260)
    command = ["model.pth", "--prompt=a", "--max_tokens=1"]
    assert "with --tokenizer" in refusal(main, ["generate", *command])
    write_metadata(TokenizerMetadata("bytes", template={"format": "prompt/completion"}), "model.pth")
    assert generated(*command).out.startswith("a")
    assert "no place for --system" in refusal(main, ["generate", *command, "--chat", "--system=x"])
    write_metadata(TokenizerMetadata("/moved/tokenizer.json"), "model.pth")
    assert "Say where it is with --tokenizer" in refusal(main, ["generate", *command])
    assert generated(*command, "--tokenizer=bytes").out.startswith("a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--prompt, or add --chat"),
        (["--prompt=a", "--system=b"], "Add --chat"),
        (["--prompt=a", "--think=on"], "Add --chat"),
        (["--prompt=a", "--output=a.jsonl"], "Name one with --prompts"),
        (["--chat", "--ignore_end"], "Remove one"),
        (["--chat", "--prompt= "], "is empty"),
        (["--prompt=\udcff"], "UTF-8"),
    ],
)
def test_flags_that_do_not_go_together(arguments, message, refusal):
    assert message in refusal(main, ["generate", "model.pth", *arguments])


def test_a_tuned_checkpoint_whose_base_has_moved(project, generated, refusal):
    checkpoint = str(project.fit("--model.lora_r=2", "--model.state_tuning=true").last_checkpoint)
    flags = ["--prompt=a", "--temperature=0", "--max_tokens=9", "--ignore_end"]
    expected = generated(checkpoint, *flags).out
    Path("model.pth").rename("moved.pth")
    assert "--base" in refusal(main, ["generate", checkpoint, *flags])
    assert generated(checkpoint, "--base=moved.pth", *flags).out == expected != generated("moved.pth", *flags).out
    assert "--base has no effect" in generated("moved.pth", "--base=moved.pth", *flags).err
    assert "Give it as the model" in refusal(main, ["generate", "moved.pth", f"--state={checkpoint}", *flags])


@pytest.mark.slow
def test_samples_are_what_generate_writes_and_leave_the_run_as_it_is(project, capsys):
    project.config["trainer"] |= {"val_check_interval": 2}
    plain, losses = project.fit().update(), project.logged("validation/loss")
    random_state = read_checkpoint(project.last_checkpoint)["infctx"]["random_state"]["torch"].clone()
    project.config["model"] |= {"sample_prompts": PROMPTS, "sample_tokens": 6}
    capsys.readouterr()
    assert largest_difference(project.fit().update(), plain) == 0
    assert torch.equal(read_checkpoint(project.last_checkpoint)["infctx"]["random_state"]["torch"], random_state)
    assert project.logged("validation/loss") == losses
    assert len(losses) == 2  # After step 2, and at the end.

    model, template = load_model(project.last_checkpoint), Template(**read_metadata(project.last_checkpoint).template)
    saved = (project.run_folder / "samples.txt").read_text()
    earlier, _, last = saved.partition("Samples after step 3:\n")
    assert earlier.startswith("Samples after step 2:\n  Prompt: Who: you?\n")
    assert last.strip() in capsys.readouterr().out
    for prompt in PROMPTS:
        conversation = Conversation(TextGenerator(model, built_in("bytes"), sampler(1.0, 0.7, 3)), Prompter(template))
        reply = printable("".join(conversation.reply(prompt, 6))).replace("\n", "\n          ")
        assert f"  Prompt: {prompt}\n  Reply:  {reply}\n" in last


@pytest.mark.slow
def test_samples_reach_the_loggers_as_text(project, script):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.config["trainer"]["logger"] = [
        {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "logs"}},
        {"class_path": "WandbLogger"},
    ]
    project.config["model"] |= {"sample_prompts": ["a"], "sample_chat": False}
    prompts = script("# b\x1b\0")
    # The logger adopts this run. A patch of its class would spoil the signature that jsonargparse reads and keeps.
    with mock.patch("wandb.run", mock.MagicMock(id="run")) as run:
        project.fit("--trainer.max_steps=2", "--trainer.enable_checkpointing=false")
    (event,) = EventAccumulator("logs/lightning_logs/version_0").Reload().Tensors("samples/text_summary")
    assert (event.step, event.tensor_proto.string_val) == (1, [b"      Prompt: a\n      Model:  # b\\x1b"])
    (logged,) = [call.args[0] for call in run.log.call_args_list if "samples" in call.args[0]]
    assert (logged["samples"].data, logged["trainer/global_step"]) == ([[2, "a", "# b\x1b"]], 1)
    assert prompts == ["a"]


def test_samples_that_cannot_be_written(project, refusal, capsys):
    project.config["model"] |= {"sample_prompts": ["a", " "]}
    assert "sample_tokens is 0" in refusal(project.fit, "--model.sample_tokens=0")
    assert "One is empty" in refusal(project.fit)
    project.fit("--trainer.max_steps=1", "--trainer.check_val_every_n_epoch=2")
    assert "this run has none" in capsys.readouterr().err
    assert project.logged("validation/loss") == []


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_samples_on_two_ranks(project, strategy):
    """Step 2 is saved before its samples, so a run without any that resumes there must end with the same bits."""
    project.use_model("v7", vocab_size=256, n_layer=1)
    project.config["trainer"] |= {"val_check_interval": 2}
    project.config["model"] |= {"sample_prompts": ["More than a segment"], "sample_tokens": 3}
    output = project.save_to("whole", every_n_train_steps=2, save_top_k=-1).start(strategy).wait().output
    assert output.count("Samples after step 2:") == output.count("Samples after step 3:") == 1
    on_two_ranks = (project.run_folder / "samples.txt").read_text().partition("Samples after step 3:")[2]
    project.save_to().start(strategy, "--ckpt_path=whole/epoch=0-step=2.ckpt", "--model.sample_prompts=[]").wait()
    assert largest_difference(project.update("saved/last.ckpt"), project.update("whole/last.ckpt")) == 0
    project.validate("--ckpt_path=whole/last.ckpt", "--trainer.devices=1", "--trainer.strategy=auto")
    assert (project.run_folder / "samples.txt").read_text() == f"Samples after step 3:{on_two_ranks}"


@pytest.mark.slow
def test_a_signal_to_one_rank_ends_the_samples_and_saves(project):
    project.config["model"] |= {"sample_prompts": ["a"] * 50}
    project.config["trainer"] |= {"val_check_interval": 2}
    project.save_to("saved", ("Signal", {"number": 15, "step": 2, "call": 6, "rank": 1, "in_validation": True}))
    output = project.start("ddp").wait(128 + signal.SIGTERM).output
    assert "Validation loss after step 2" in output
    assert "Samples after" not in output
    assert project.saved_steps()["last.ckpt"] == 2


def test_a_chat_model_keeps_its_template_when_it_is_tuned_on_plain_text(project):
    template = Template(keys=KEYS).to_json()
    write_metadata(TokenizerMetadata("bytes", template=template), "model.pth")
    Path("chats.jsonl").write_text('{"text": "One."}\n{"text": "Two."}\n')
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "chats.jsonl"}
    assert read_metadata(project.fit().last_checkpoint).template == template
