"""The harness on local task files, against the `rwkv` package."""

import math
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import yaml

from infctx import api
from infctx.cli import main
from infctx.tokenizer import load_tokenizer
from infctx.weights.metadata import TokenizerMetadata, write_metadata
from tests.evaluate.references import package_continuation, package_scores, read_rows, write_rows

pytestmark = pytest.mark.slow  # Importing the harness takes seconds.

ROWS = [
    {"question": "First Citizen:\nWe are", "choices": ["the", "好 zebras", "not so"], "label": 0},
    {"question": "What say you to the", "choices": ["x", "people", "king"], "label": 2},
    {"question": "My lord, I", "choices": ["will", "qq", "am"], "label": 1},
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
GENERATION = {"output_type": "generate_until", "doc_to_target": "{{choices[label]}}"}
SYNTHETIC = """
import datasets
from lm_eval.tasks.ruler.common_utils import aggregate_metrics, get_tokenizer, process_results

def rows(tokenizer, max_seq_lengths=(4096,), **_):
    size = len(get_tokenizer(tokenizer)("Größe").input_ids)
    rows = [{"input": "a" * length, "outputs": [""], "max_length": length, "size": size} for length in max_seq_lengths]
    return {"test": datasets.Dataset.from_list([row for row in rows for _ in range(3)])}
"""


@pytest.fixture(autouse=True)
def local(project, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    project.use_model("v7", vocab_size=256)
    write_rows("rows.jsonl", ROWS)


def task(name, **keys):
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"}}
    keys = {"task": name, **source, "test_split": "test", "doc_to_text": "question", **keys}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(keys))
    return f"{name}.yaml"


def values(result):
    return {(score["task"], score["metric"]): score["value"] for score in result["scores"]}


def assert_scores(rows, expected):
    answers = [answer for row in rows for answer in row["filtered_resps"]]
    assert [answer[0] for answer in answers] == pytest.approx([score for score, _ in expected], abs=1e-4)
    assert [answer[1] for answer in answers] == [is_greedy for _, is_greedy in expected]


@pytest.mark.parametrize("name", ["v4", "v5.2", "v6", "v7"])
def test_log_likelihoods_are_the_rwkv_packages(assets, evaluate, name):
    model = assets / f"models/{name}.pth"
    files = [task("pick", **CHOICE), task("roll", output_type="loglikelihood_rolling", doc_to_target="question")]
    result = values(evaluate("--tasks", *files, "--row_scores=out.jsonl", "--ctx_len=16", model=model))
    expected = package_scores(model, [(row["question"], f" {choice}") for row in ROWS for choice in row["choices"]])
    assert_scores(read_rows("out.jsonl")[:3], expected)
    picked = np.reshape([score for score, _ in expected], (3, 3)).argmax(1)
    assert result["pick", "acc"] == np.mean(picked == [row["label"] for row in ROWS])
    whole = [score for score, _ in package_scores(model, [("", row["question"]) for row in ROWS])]
    assert [row["filtered_resps"][0] for row in read_rows("out.jsonl")[3:]] == pytest.approx(whole, abs=1e-4)
    size = sum(len(row["question"]) for row in ROWS)
    assert result["roll", "bits_per_byte"] == pytest.approx(-sum(whole) / size / math.log(2), abs=1e-4)


def test_generation_is_greedy_and_stops(assets, evaluate):
    model = assets / "models/v7.pth"
    file = task("write", **GENERATION, generation_kwargs={"until": ["e"], "max_gen_toks": 4, "top_k": 3})
    evaluate("--tasks", file, "--row_scores=out.jsonl", "--batch_size=2", model=model)
    assert "are not applied: top_k" in evaluate.notices
    whole = [package_continuation(model, row["question"], 4).decode() for row in ROWS]
    assert any("e" in text for text in whole)
    assert [row["resps"][0][0] for row in read_rows("out.jsonl")] == [text.partition("e")[0] for text in whole]

    evaluate(
        "--tasks",
        task("write", **GENERATION, generation_kwargs={"until": [], "max_gen_toks": 4}),
        "--chat",
        "--rows=1",
        "--row_scores=out.jsonl",
        model=model,
    )
    reply = package_continuation(model, f"User: {ROWS[0]['question']}\n\nAssistant:", 4).decode()
    assert read_rows("out.jsonl")[0]["resps"] == [[reply.removeprefix(" ").rstrip()]]


@pytest.mark.parametrize("prefix", [None, "It is"])
def test_a_chat_has_the_recorded_template(evaluate, prefix):
    write_metadata(TokenizerMetadata("bytes", template={"keys": {"chat_user_prefix": "Q> "}}), "model.pth")
    shots = {"sampler": "first_n", "samples": [{"question": "Hi", "choices": ["a", "b"], "label": 1}]}
    file = task("pick", **CHOICE, description="Pick.", fewshot_config=shots, gen_prefix=prefix)
    evaluate("--tasks", file, "--chat", "--num_fewshot=1", "--rows=1", "--row_scores=out.jsonl")
    start = f" {prefix}" if prefix else ""
    context = f"System: Pick.\n\nQ> Hi\n\nAssistant:{start} b\n\nQ> {ROWS[0]['question']}\n\nAssistant:{start}"
    expected = package_scores("model.pth", [(context, f" {choice}") for choice in ROWS[0]["choices"]])
    assert_scores(read_rows("out.jsonl"), expected)


def test_no_text_is_lost_where_a_token_spans_the_boundary(project):
    from infctx.evaluate.harness import HarnessModel

    project.use_model("v7", vocab_size=65536)
    asked = [("The answer is ", "yes"), ("Inter", "national"), ("", "Hello"), ("Nothing", "")]
    scores = HarnessModel("model.pth").loglikelihood([SimpleNamespace(args=pair) for pair in asked])
    pairs = [("The answer is", " yes"), *asked[1:]]
    expected = package_scores("model.pth", pairs, encode=load_tokenizer("world").encode)
    assert [score for score, _ in scores] == pytest.approx([score for score, _ in expected], abs=1e-4)


def test_a_task_like_rulers_gets_the_tokenizer_and_every_length(evaluate):
    Path("synthetic.py").write_text(SYNTHETIC, encoding="utf-8")
    Path("long.yaml").write_text(
        "task: long\ntest_split: test\ncustom_dataset: !function synthetic.rows\noutput_type: generate_until\n"
        "doc_to_text: input\ndoc_to_target: outputs\nprocess_results: !function synthetic.process_results\n"
        "metric_list: [{metric: '4096', aggregation: !function synthetic.aggregate_metrics, higher_is_better: true}]\n"
        "generation_kwargs: {until: [], max_gen_toks: 2}\n"
    )
    result = evaluate("--tasks=long.yaml", "--lengths", "30", "2k", "--rows=2", "--row_scores=out.jsonl")
    assert values(result) == {("long", "30"): 1, ("long", "2048"): 1}
    documents = [(row["doc"]["max_length"], row["doc"]["size"]) for row in read_rows("out.jsonl")]
    assert documents == [(30, 7), (30, 7), (2048, 7), (2048, 7)]


def test_from_python_on_two_devices_and_in_a_plot(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    file = task("pick", **CHOICE)
    one, two = (api.tasks("model.pth", [file], ctx_len=8, devices=count, row_scores=True) for count in (1, 2))
    assert_scores(two.row_scores, [answer for row in one.row_scores for answer in row["filtered_resps"]])
    assert "pick acc_norm" in api.compare({"one": one, "two": two}, plot="scores.svg")
    assert ">acc_norm<" in Path("scores.svg").read_text()
    main(["evaluate", "model.pth", "--tasks", file])
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["pick", "acc", f"{one.scores[0].value:.4f}"]


def test_mistakes(evaluate, refusal, monkeypatch):
    pick, write = task("pick", **CHOICE), task("write", **GENERATION)
    for arguments, message in (
        (f"{write} --devices=2", "run on one device"),
        (f"{pick} --lengths=4k", "--lengths is for RULER"),
        (f"{pick} --include_path=absent", "must be a directory"),
        (f"{pick} --metadata=3", "no JSON object"),
        (task("broken", **CHOICE, doc_to_text="{{absent}}"), "cannot load broken.yaml"),
        (task("code", **GENERATION, unsafe_code=True), "runs the code that the model writes"),
    ):
        assert message in refusal(evaluate, "--tasks", *arguments.split()), arguments
    monkeypatch.setattr("infctx.evaluate.tasks.find_spec", lambda name: None)
    assert "pip install" in refusal(evaluate, "--tasks", pick)
