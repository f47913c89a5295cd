"""The Modelfile. The slow tests run it in Ollama, if INFCTX_TEST_OLLAMA names that program."""

import http.client
import json
import os
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from infctx.data.formats.template import Template
from infctx.data.formats.types import ToolCall, Turn
from infctx.data.metadata import TokenizerMetadata
from infctx.weights.metadata import write_metadata
from tests.data.formats.test_template import CHATML, IOPAIRS
from tests.data.rows import options
from tests.weights.exports import export, make, make_answering

PROGRAM = os.environ.get("INFCTX_TEST_OLLAMA")
ODD = {"chat_user_prefix": '{{ "Q" }}"""\\n{', "chat_assistant_prefix": "答\u3000😀:\\t", "chat_suffix": '\r"'}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


def export_with(template, arguments="model.pth out.gguf"):
    write_metadata(TokenizerMetadata("bytes", template=template.to_json()), "model.pth")
    export(arguments)


def test_the_modelfile_has_the_template_and_the_stop_text(refusal, capsys):
    make("v7", n_layer=1, n_embd=64, head_size=64, vocab_size=256)
    export("model.pth Q8_0")
    assert 'FROM "./rwkv_model.gguf"\nTEMPLATE """{{ .Prompt }}"""' in Path("rwkv_model.Modelfile").read_text()
    export_with(Template(keys={"chat_user_prefix": "Q> "}))
    assert "Q> {{ .Content }}\n\n" in (text := Path("out.Modelfile").read_text())
    assert text.endswith('PARAMETER stop """\n\nQ>"""\n')
    assert r"llama-cli -m out.gguf -r '\n\nQ>'" in capsys.readouterr().err
    export_with(Template(keys=ODD))
    assert "cannot hold the stop text" in capsys.readouterr().err
    assert Path("out.Modelfile").read_text().count('"""') == 2
    Path("mine.Modelfile").write_text("FROM mine")
    assert "--force" in refusal(export, "model.pth mine.gguf")
    assert not Path("mine.gguf").exists()


@pytest.fixture
def ollama(tmp_path):
    """A function that creates a model of out.Modelfile and chats with it, on a server of its own."""
    if not PROGRAM:
        pytest.skip("INFCTX_TEST_OLLAMA is not set")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}

    def ask(path, **body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.loads(connection.getresponse().read())

    def chat(messages, **more):
        subprocess.run([PROGRAM, "create", "out", "-f", "out.Modelfile"], env=environment, check=True)
        settings = {"temperature": 0, "num_predict": 30, "num_thread": 1}
        return ask("/api/chat", model="out", messages=messages, stream=False, options=settings, **more)

    with open(tmp_path / "ollama.log", "wb") as log:
        server = subprocess.Popen([PROGRAM, "serve"], env=environment, stdout=log, stderr=log)
    try:
        for _ in range(600):
            with suppress(ConnectionError):
                ask("/api/version")
                break
            time.sleep(0.1)
        yield chat
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_ollama_writes_the_prompts_of_training(ollama):
    make("v7", n_layer=1, n_embd=64, head_size=64, vocab_size=256)
    texts = [("system", "Be brief."), ("user", "Hi {{ you }}"), ("assistant", "One.\n\nTwo."), ("user", "More")]

    def assert_same(template, turns, expected_turns=None, tools=()):
        export_with(template)
        messages = [
            {"role": turn.role, "content": turn.text, "tool_calls": [{"function": c._asdict()} for c in turn.calls]}
            for turn in turns
        ]
        listed = [{"type": "function", "function": tool} for tool in tools]
        reply = ollama(messages, tools=listed, _debug_render_only=True)
        assert "_debug_info" in reply, reply
        assert reply["_debug_info"]["rendered_template"] == template.prompt_text(expected_turns or turns, tools)

    turns = [Turn.of(*each) for each in texts]
    for keys in ({}, CHATML, ODD):
        assert_same(Template(keys=keys), turns)
    assert_same(Template(), [turns[1], Turn.of("assistant", " With its space"), turns[3]])
    call = Turn.of("assistant", "")._replace(calls=(ToolCall("add", {"a": 1}),) * 2)
    assert_same(Template(), [*turns, call, Turn.of("tool", "2")], tools=[TOOL, TOOL])
    assert_same(Template.of("iopairs", options(**IOPAIRS)), turns[1:])
    assert_same(Template("multi-column"), turns, turns[::3])
    assert_same(Template("prompt/completion"), turns[1:], turns[3:])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["v6", "v7"])
def test_a_reply_ends_at_the_stop_text(ollama, arch):
    make_answering(arch)
    write_metadata(TokenizerMetadata("world", template=Template().to_json()), "model.pth")
    export("model.pth out.gguf q8_0")
    reply = ollama([{"role": "user", "content": "Hi"}])
    assert (reply["message"]["content"].strip(), reply["done_reason"]) == ("Yes", "stop")


@pytest.mark.slow
def test_ollama_recognizes_a_call(ollama):
    make_answering("v7", ' ```json\n{"name":"add","arguments":{}}')
    export("model.pth out.gguf")
    reply = ollama([{"role": "user", "content": "Hi"}], tools=[{"type": "function", "function": TOOL}])
    assert [call["function"]["name"] for call in reply["message"].get("tool_calls", ())] == ["add"], reply
