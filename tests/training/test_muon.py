"""`model.optimizer: muon`, against torch's two optimizers in a plain loop."""

import math

import pytest
import torch

from benchmarks import time_to_loss
from infctx.config.model import ModelOptions
from infctx.model.adapters import block_linears
from infctx.model.spec import ARCHITECTURES
from infctx.training.optimizer import configure_step, make_optimizer
from infctx.weights.read import read_checkpoint
from tests.models import plain_gradients, random_model, random_sample, worst_error
from tests.project import largest_difference, slow

MUON = ["--model.optimizer=muon", "--model.lr_init=0.01", "--model.adam_eps=0.01"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_steps_equal_those_of_torchs_two_optimizers(arch):
    model, twin = random_model(arch).float(), random_model(arch).float()
    twin.load_state_dict(model.state_dict())
    options = ModelOptions(optimizer={"class_path": "muon", "init_args": {"momentum": 0.8}}, weight_decay=0.3)
    optimizer, large = make_optimizer(model, True, options), [layer.weight for _, layer in block_linears(twin)]
    configure_step(optimizer, options, learning_rate=0.1, adam_eps=0.5)
    groups = [
        {"params": [parameter], "lr": 0.1 * twin.lr_multipliers().get(name, 1)}
        | {"weight_decay": 0.3 * (name in ("emb.weight", "head.weight"))}
        for name, parameter in twin.named_parameters()
        if not any(parameter is matrix for matrix in large)
    ]
    muon = torch.optim.Muon(large, lr=0.1, weight_decay=0.3, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=0.5, fused=True)
    for _ in range(2):
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        with torch.autocast("cpu", torch.float16):
            optimizer.step()
        muon.step()
        adamw.step()
    assert largest_difference(model.state_dict(), twin.state_dict()) == 0


def test_a_run_resumes_to_the_same_bits(project):
    options = [*MUON, "--trainer.max_epochs=3"]
    whole = project.save_to("whole", save_top_k=-1).fit(*options).update("whole")
    resumed = project.save_to("resumed").fit(*options, "--ckpt_path=whole/epoch=0-step=1.ckpt").update("resumed")
    assert largest_difference(resumed, whole) == 0


def momenta(checkpoint):
    saved = read_checkpoint(checkpoint)["optimizer_states"][0]
    names = [name for group in saved.get("param_groups", []) for name in group["param_names"]]
    states = {names[key] if isinstance(key, int) else key: state for key, state in saved["state"].items()}
    values = {name: state["momentum_buffer"] for name, state in states.items() if "momentum_buffer" in state}
    return {name: value if isinstance(value, torch.Tensor) else value.read() for name, value in values.items()}


@pytest.mark.parametrize(("strategy", "devices"), [slow("ddp", 2), slow("fsdp", 3)])
def test_several_ranks_equal_one_and_resume_exactly(project, strategy, devices):
    """The first momentum is a twentieth of the gradient. The update is rounded to bf16 many times over."""
    project.use_rows([random_sample(length) for length in (70, 6, 41, 17, 33, 25)])
    options, first = [*MUON, "--trainer.max_epochs=2", "--trainer.target_batch_size=6"], "epoch=0-step=1.ckpt"
    alone = project.save_to("alone", save_top_k=-1).fit(*options).update(f"alone/{first}")
    project.save_to("whole", save_top_k=-1).start(strategy, *options, devices=devices).wait()
    gradients, saved = plain_gradients(project.model(), project.train)[0], momenta(f"whole/{first}")
    assert saved.keys() == {f"{name}.weight" for name, _ in block_linears(project.model())}
    assert worst_error(saved, {name: gradients[name] / 20 for name in saved}) < 1e-5
    update = project.update(f"whole/{first}")
    assert worst_error(update, alone) < 0.1
    project.save_to("resumed").start(strategy, *options, f"--ckpt_path=whole/{first}", devices=devices).wait()
    assert largest_difference(project.update("resumed"), project.update("whole")) == 0


def test_a_run_without_large_matrices_is_refused(project, refusal):
    assert "Set model.optimizer to adamw" in refusal(project.fit, *MUON, "--model.lora_r=2")


@pytest.mark.slow
def test_deepspeed_is_refused_with_the_alternative(project):
    assert "Set trainer.strategy to fsdp or ddp" in project.start("zero2", *MUON).wait(2).output


@pytest.mark.parametrize("gain", [0.6, 1.1, 2.2])
def test_the_benchmark_finds_a_known_gain(gain):
    def run(optimizer, seed, rate, steps):
        worth, best = (gain, 0.016) if optimizer == "muon" else (1, 0.002)
        return time_to_loss.Result(9 - math.log(worth * steps) + math.log(rate / best) ** 2, steps, steps, steps)

    rates, _, tokens, *_ = time_to_loss.compare(run, seeds=2, steps=200)
    assert (rates, tokens) == ("0.002, 0.016", f"{gain:.2f}x ({gain:.2f} to {gain:.2f})")
