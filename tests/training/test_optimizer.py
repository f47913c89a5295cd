import pytest

from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.spec import ARCHITECTURES
from infctx.training.optimizer import configure_step, make_optimizer
from infctx.training.schedule import make_schedule
from tests.models import random_model


def rates(count, steps_per_epoch=4, total_steps=8, **settings):
    schedule = make_schedule(ModelOptions(**{"lr_init": 10, "lr_final": 2, **settings}), steps_per_epoch, total_steps)
    return pytest.approx([schedule.lr_at(step) for step in range(count)], abs=0.005)


def test_the_rate_stays_at_its_final_value():
    assert rates(9, lr_period=1) == [10, 8.83, 6, 3.17, 2, 2, 2, 2, 2]


def test_warm_up_decay_and_constant_combine():
    settings = {"warmup_steps": 2, "lr_period": 6, "lr_period_type": "step", "lr_type": "linear"}
    assert rates(8, **settings) == [2, 6, 10, 8, 6, 4, 2, 2]


def test_the_period_defaults_to_the_run_or_ten_epochs():
    assert rates(3, lr_type="linear") == [10, 9, 8]
    assert rates(3, total_steps=None, lr_type="linear") == [10, 9.8, 9.6]


def test_wsd_holds_and_then_decays():
    settings = {"lr_type": "wsd", "lr_decay_ratio": 0.5, "warmup_steps": 2}
    assert rates(10, **settings) == [2, 6, 10, 10, 10, 8, 6, 4, 2, 2]
    assert rates(9, lr_final=-1, **settings) == [2, 6, 10, 10, 10, 7.5, 5, 2.5, 0]
    assert rates(7, total_steps=None, lr_period=1, **settings) == [2, 6, 10, 6, 2, 2, 2]
    with pytest.raises(UserError, match=r"wsd.*no end"):
        rates(1, total_steps=None, **settings)


@pytest.mark.parametrize("total_steps", [5, None])
def test_wsd_does_not_go_on_at_the_rate_0_unasked(total_steps):
    settings = {"lr_type": "wsd", "lr_decay_ratio": 0.5, "lr_period": 0.9}
    with pytest.raises(UserError, match=r"teach nothing(.|\n)*--trainer.max_steps=4,"):
        rates(1, total_steps=total_steps, lr_final=-1, **settings)
    assert rates(4, total_steps=4, lr_final=-1, **settings) == [10, 10, 10, 3.75]
    assert rates(5, total_steps=total_steps, lr_final=0, **settings) == [10, 10, 10, 3.75, 0]


def test_constant_rates():
    assert rates(3, lr_final=-1) == [10, 10, 10]
    assert rates(3, lr_period=0) == [2, 2, 2]
    assert rates(3, total_steps=2, warmup_steps=4) == [2, 4, 6]


def test_a_period_that_ends_within_the_warm_up_is_refused():
    with pytest.raises(UserError, match=r"lr_period.*warmup_steps"):
        rates(1, warmup_steps=5, lr_period=1)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("layerwise_lr", [True, False])
def test_rate_multipliers_and_decay(arch, layerwise_lr):
    model = random_model(arch)
    optimizer = make_optimizer(model, fused=False)
    configure_step(
        optimizer, ModelOptions(layerwise_lr=layerwise_lr, weight_decay=0.3), learning_rate=0.1, adam_eps=1e-8
    )
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        group, last = groups[id(parameter)], name.removesuffix(".weight").rpartition(".")[2]
        assert group["lr"] == 0.1 * ({"time_decay": 2, "w0": 2, "time_first": 3}.get(last, 1) if layerwise_lr else 1)
        is_large = last in ("emb", "head", "key", "value", "receptance", "output", "gate")
        assert group["weight_decay"] == (0.3 if is_large else 0)
