"""Preference tuning through `fit`, against the papers' formulas in float64 on whole samples."""

import json
import math
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from infctx import api
from infctx.bptt.examples import documents
from infctx.bptt.preference import Scores, preference_loss
from infctx.cli import main
from infctx.config.load import load_config
from infctx.config.model import ModelOptions
from infctx.data.prepare import prepare_data
from infctx.errors import UserError
from tests.models import rwkv_package_logits, worst_error
from tests.project import largest_difference, moved, quick_only

OBJECTIVES = ("dpo", "orpo", "simpo", "kto")
EXACT = ["--trainer.precision=64", "--model.lr_init=5", "--model.lr_final=5"]


def write_rows(rows):
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def pairs(project):
    """Six pairs to train on and two to validate on. Most of their documents are longer than ctx_len."""
    project.use_model("v7", vocab_size=256)
    write_rows(
        {"prompt": f"Say {n}" + "!" * n, "chosen": f" {n}" * (9 - n), "rejected": " no" * n} for n in range(1, 9)
    )
    project.config["data"] = {"data_path": "pairs", "source": "json", "source_data_dir": "pairs.jsonl", "test_split": 2}
    project.config["data"] |= {"tokenizer": "bytes", "dataloader_shuffle_training": False}
    project.config["model"]["objective"] = "dpo"
    project.config["trainer"] |= {"target_batch_size": 4, "max_epochs": None, "max_steps": 2}
    return project


def saved_rows(project):
    data = prepare_data(load_config(project.config).data)
    return list(data.train), list(data.test)


def log_prob(model, document):
    """The answer's log-probability, its length, and the largest logit at each of its tokens."""
    tokens, mask = torch.tensor(document.tokens), torch.tensor(document.mask[1:])
    logits = model(tokens[None, :-1])[0][0][mask]
    return logits.log_softmax(1).gather(1, tokens[1:][mask, None]).sum(), len(logits), logits.max(1).values


def paper_loss(objective, model, reference, rows):
    """The loss, the margins and the L2Wrap penalty, at the default settings but for KTO's weight."""
    losses, margins, largest = [], [], []

    def ratio(document):
        return log_prob(model, document)[0] - log_prob(reference, document)[0].detach()

    if objective == "kto":
        baseline = max(0, np.mean([ratio(documents([row])[2]).item() for row in rows]))
    for row in rows:
        chosen, rejected = documents([row])[:2]
        scored = [log_prob(model, each) for each in (chosen, rejected) if each.mask.any()]
        largest += [logits for _, _, logits in scored]
        means = [total / length for total, length, _ in scored]
        if objective == "dpo":
            margin = 0.1 * ratio(chosen) - 0.1 * ratio(rejected)
            loss = -margin.sigmoid().log()
        elif objective == "simpo":
            margin = 2 * means[0] - 2 * means[1]
            loss = -(margin - 0.5).sigmoid().log()
        elif objective == "orpo":
            odds = [mean.exp() / (1 - mean.exp()) for mean in means]
            margin = (odds[0] / odds[1]).log()
            loss = -means[0] - 0.1 * margin.sigmoid().log()
        else:
            weight = 1 if chosen.mask.any() else 1.5
            margin = 0.1 * (ratio(chosen) - baseline if chosen.mask.any() else baseline - ratio(rejected))
            loss = weight - weight * margin.sigmoid()
        losses.append(loss)
        margins.append(margin.item())
    return torch.stack(losses).mean(), np.array(margins), 1e-4 / 2 * torch.cat(largest).square().mean()


def trl_loss(objective, model, reference, rows):
    """DPOTrainer's loss on a padded batch, with stand-ins for the trainer and for a transformers model."""
    trainer_class = pytest.importorskip("trl.trainer.dpo_trainer").DPOTrainer

    def wrapped(network):
        def call(input_ids, labels, **_):
            logits = network(input_ids[:, :-1])[0]
            log_probs = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
            return SimpleNamespace(log_probs=log_probs, entropy=log_probs, mean_logits=log_probs, is_top1=log_probs > 0)

        return call

    def same(tensor):
        return tensor

    trainer = SimpleNamespace(beta=0.1, loss_types=["sigmoid"], loss_weights=[1], f_divergence_type="reverse_kl")
    trainer.aux_loss_enabled = trainer.precompute_ref_logps = trainer.use_weighting = trainer.ld_alpha = None
    trainer.model = torch.nn.Module().eval()
    for name in ("is_activation_checkpointing", "activation_checkpointing_disable", "activation_checkpointing_enable"):
        setattr(trainer.model, name, None)
    trainer.args, trainer.ref_model = SimpleNamespace(gradient_checkpointing_kwargs=None), wrapped(reference)
    trainer.accelerator = SimpleNamespace(device="cpu", gather=same, gather_for_metrics=same)
    trainer._metrics, trainer._total_train_tokens = {"eval": defaultdict(list)}, 0
    both = documents(rows)[::2] + documents(rows)[1::2]
    inputs = {
        name: pad_sequence([torch.tensor(getattr(each, field)).long() for each in both], batch_first=True)
        for name, field in (("input_ids", "tokens"), ("completion_mask", "mask"))
    }
    loss = trainer_class._compute_loss(trainer, wrapped(model), inputs, False)
    _, margins, penalty = paper_loss(objective, model, reference, rows)
    assert trainer._metrics["eval"]["rewards/margins"] == [pytest.approx(margins.mean())]
    return loss, margins, penalty


def use(project, objective):
    project.config["model"] |= {"objective": objective} | (
        {"kto_undesirable_weight": 1.5} if objective == "kto" else {}
    )
    return project


def check_against(project, loss_of=paper_loss):
    """The second step counts most: in the first, the model is its own reference."""
    objective, (train, test) = project.config["model"]["objective"], saved_rows(project)
    model, reference, expected = project.model(), project.model(), []
    groups = [{"params": [each], "lr": 10 if name.endswith("w0") else 5} for name, each in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, eps=100, betas=(0.9, 0.99), weight_decay=0)
    for rows in (train[:4], train[4:8]):
        loss, margins, penalty = loss_of(objective, model, reference, rows)
        (loss + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append((loss.item(), margins.mean()))
    assert worst_error(project.update(), moved(model, reference)) < 1e-9
    logged = np.array([project.logged("train/loss"), project.logged("train/margin")]).T
    assert logged == pytest.approx(np.array(expected), abs=1e-9)
    loss, margins, _ = loss_of(objective, model, reference, test)
    assert project.logged("validation/loss")[-1] == pytest.approx(loss.item())
    assert project.logged("validation/accuracy")[-1] == (margins > 0).mean()


@pytest.mark.parametrize("objective", quick_only(OBJECTIVES, "dpo", "kto"))
def test_segments_give_the_loss_and_gradient_of_the_paper(pairs, objective):
    check_against(use(pairs, objective).fit(*EXACT, "--trainer.microbatch_size=3", "--model.ctx_len=12"))


@pytest.mark.slow
def test_dpo_has_the_loss_and_gradient_of_trl(pairs):
    check_against(pairs.fit(*EXACT), trl_loss)


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "strategy", "split"), [("dpo", "fsdp", 1), ("kto", "ddp", 2)])
def test_two_ranks(pairs, objective, strategy, split):
    use(pairs, objective).start(strategy, *EXACT, f"--trainer.sequence_parallel={split}").wait()
    check_against(pairs)
    loss, alone = pairs.logged("validation/loss")[-1], ["--trainer.devices=1", "--trainer.strategy=auto"]
    pairs.validate(*EXACT, *alone, f"--ckpt_path={pairs.last_checkpoint}")  # With the reference that it holds.
    assert pairs.logged("validation/loss") == [pytest.approx(loss)]


@pytest.mark.parametrize(("shift", "baseline"), [(3.0, 2.0), (-3.0, 0.0)])
def test_the_kto_baseline_is_the_mean_of_the_step_and_never_negative(shift, baseline):
    policy = torch.tensor([[-4, 0, shift - 10], [0, -9, -9]], dtype=torch.float64, requires_grad=True)
    reference = torch.tensor([[-5.0, 0, -10], [0, -6, -10]])
    loss, margins = preference_loss(Scores(policy, reference, torch.eye(2)), ModelOptions(objective="kto"))
    assert margins.tolist() == pytest.approx([0.1 * (1 - baseline), 0.1 * (baseline + 3)])
    assert not torch.autograd.grad(loss, policy)[0][:, 2].any()


def test_orpo_stays_finite_for_an_answer_that_is_certain():
    policy = torch.tensor([[0, -5, 0], [-5, 0, 0]], dtype=torch.float64, requires_grad=True)
    loss, _ = preference_loss(Scores(policy, 0 * policy, torch.ones(2, 2)), ModelOptions(objective="orpo"))
    assert loss.isfinite()
    assert torch.autograd.grad(loss, policy)[0].isfinite().all()


@pytest.mark.parametrize("objective", quick_only(("dpo", "kto"), "dpo"))
def test_a_run_resumes_to_the_same_bits_and_keeps_its_reference(pairs, objective):
    options = ["--auto-resume-ckpt-dir=auto", "--model.dropout=0.1", "--model.lr_init=5"]
    use(pairs, objective).save_to("whole").fit(*options)
    loss = pairs.logged("validation/loss")[-1]
    pairs.save_to("resumed").fit(*options, "--trainer.max_steps=1")
    pairs.fit(*options)
    assert largest_difference(pairs.update("resumed"), pairs.update("whole")) == 0
    assert pairs.validate("--ckpt_path=last").logged("validation/loss") == [loss]

    with pytest.raises(UserError, match=r"trained with model\.objective .* Undo the change"):
        api.train(load_config(pairs.arguments(*options, "--model.objective=simpo", "--model.kto_undesirable_weight=1")))
    with pytest.raises(UserError, match="holds the reference's scores for the old rows only"):
        api.train(load_config(pairs.arguments(*options, "--data.test_split=1", "--allow_mismatch=resume_data")))


@pytest.mark.slow
def test_the_reference_has_the_loaded_adapter_and_no_dropout(pairs):
    pairs.fit("--model.objective=simpo", "--model.lora_r=4")
    main(["export", str(pairs.last_checkpoint), "adapter", "fp32", "--format=adapter"])
    tuned, (_, test) = pairs.model(pairs.last_checkpoint), saved_rows(pairs)
    pairs.fit("--model.load_adapter=adapter", "--model.lora_dropout=0.5", "--model.lr_init=5")
    expected, other = (
        paper_loss("dpo", pairs.model(pairs.last_checkpoint), reference, test)[1].mean()
        for reference in (tuned, pairs.model())
    )
    assert pairs.logged("validation/margin")[-1] == pytest.approx(expected, abs=1e-5) != other


@pytest.mark.slow
def test_dpo_raises_held_out_accuracy_in_the_rwkv_package(pairs):
    """The chosen answer is a word in lowercase, and the rejected one is another in capitals. No word comes twice."""
    words = ["".join(word) for word in np.random.default_rng(0).choice(list("abcdefgh"), (3, 200, 4)).reshape(-1, 4)]
    triples = zip(words[:200], words[200:400], words[400:], strict=True)
    write_rows({"prompt": f"{a}:", "chosen": f" {b}", "rejected": f" {c.upper()}"} for a, b, c in triples)
    pairs.config["data"]["test_split"] = 40
    pairs.config["model"] |= {"lr_init": 3e-3, "adam_eps": 1e-8, "ctx_len": 256, "grad_cp": False}
    pairs.fit("--trainer.max_steps=30", "--trainer.target_batch_size=16", "--trainer.check_val_every_n_epoch=3")
    main(["export", str(pairs.last_checkpoint), "tuned.pth", "fp32"])
    held_out = documents(saved_rows(pairs)[1])

    def differences(path):
        all_logits = rwkv_package_logits(path, [each.tokens[:-1] for each in held_out])
        scores = [
            logits.log_softmax(1)[range(len(logits)), each.tokens[1:]][each.mask[1:]].sum().item()
            for each, logits in zip(held_out, all_logits, strict=True)
        ]
        return np.subtract(scores[::2], scores[1::2])

    before, after = differences("model.pth"), differences("tuned.pth")
    print(f"Accuracy on {len(after)} held-out pairs: {(before > 0).mean():.3f} -> {(after > 0).mean():.3f}")
    assert (before > 0).mean() < 0.7
    assert (after > 0).mean() > 0.9
    assert pairs.logged("validation/margin")[-1] == pytest.approx(0.1 * (after - before).mean(), rel=1e-3)


def test_evaluate_scores_only_the_chosen_answers(pairs):
    chosen = [documents([row])[0] for row in saved_rows(pairs)[1]]
    scored = [log_prob(pairs.model(), each) for each in chosen]
    expected = -sum(total.item() for total, _, _ in scored) / sum(length for _, length, _ in scored)
    assert math.isclose(api.evaluate("model.pth", config=load_config(pairs.config)).loss, expected, rel_tol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.bptt_learning_range=2", r"whole answers.*model\.bptt_learning_range\. Remove"),
        ("--model.bptt_truncated_learning=true", "bptt_truncated_learning"),
        ("--model.ctx_len_cutoffs=[64]", "ctx_len_cutoffs"),
        ("--model.seq_len_warmup_ratio=0.1", "seq_len_warmup_ratio"),
        ("--model.token_loss_threshold=0.1", "token_loss_threshold"),
        ("--model.token_dropout_rate=0.1", "token_dropout_rate"),
        ("--model.position_loss_bias=0.5", "position_loss_bias"),
        ("--model.preference_beta=0", "more than 0"),
        ("--model.simpo_margin=1", "Set that to simpo"),
        ("--model.objective=cross_entropy --model.preference_beta=1", "Set that to dpo or"),
        ("--data.streaming=true", r"data\.streaming does not work with preference tuning"),
        ("--data.packing_enable=true", "target_batch_tokens"),
        ("--data.datapack_config_path=pack.yml", "one directory"),
        ("--data.data_path=data --data.source=null", "the data in data is for cross_entropy"),
        ("--model.objective=cross_entropy --data.preference_rows=pairs", "is for dpo, orpo or simpo"),
    ],
)
def test_a_bad_combination_stops_before_training(pairs, flags, message):
    with pytest.raises(UserError, match=message):
        api.train(load_config(pairs.arguments(*flags.split())))
