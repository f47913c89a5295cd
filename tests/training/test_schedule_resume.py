import random
import re
from pathlib import Path

import pytest

from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.training.schedule import Schedules

DIRECTORY = Path("saved")
WSD = {"lr_type": "wsd", "lr_decay_ratio": 0.5}


def schedules(total=8, **settings):
    options = ModelOptions(**{"lr_init": 10, "lr_final": 2, "lr_type": "linear", **settings})
    return Schedules.of(options, 2, total, 100)


def rates_from(step, old, new, count=5):
    followed = new.resumed(old.saved(), step, DIRECTORY).followed
    return pytest.approx([followed.lr_at(step + index) for index in range(count)])


@pytest.mark.parametrize(
    ("step", "old", "new", "rates"),
    [
        (4, {}, {"total": 20}, [6, 5.75, 5.5, 5.25, 5]),
        (4, {}, {"total": 6}, [6, 4, 2, 2, 2]),
        (8, {}, {"total": 20}, [2] * 5),
        (4, {}, {"warmup_steps": 6}, [6, 5, 4, 3, 2]),
        (4, {}, {"lr_period": 1}, [6, 5, 4, 3, 2]),
        (4, {}, {"lr_final": 4}, [6, 5.5, 5, 4.5, 4]),
        (4, {}, {"lr_final": -1, "lr_type": "constant"}, [6] * 5),
        (4, {"lr_final": -1}, {}, [10, 8, 6, 4, 2]),
        (4, {}, {"lr_type": "exponential", "lr_gamma": 0.5}, [6, 6, 3, 3, 2]),
        (2, {"warmup_steps": 4}, {"warmup_steps": 6}, [6, 7, 8, 9, 10]),
        (2, {"warmup_steps": 4}, {"warmup_steps": 1}, [6, 8, 10, 8, 6]),
        (4, WSD, WSD | {"total": 12}, [10, 10, 10, 26 / 3, 22 / 3]),
        (3, WSD | {"total": 20}, WSD | {"total": 5}, [10, 6, 2, 2, 2]),
        (5, WSD, WSD | {"total": 7}, [8, 5, 2, 2, 2]),
        (4, {}, WSD | {"total": 12}, [6, 6, 6, 16 / 3, 14 / 3]),
        # The rate itself has changed.
        (4, {}, {"lr_init": 18}, [10, 8, 6, 4, 2]),
        (8, {}, {"total": 20, "lr_final": 3}, [3] * 5),
    ],
)
def test_a_changed_schedule(step, old, new, rates):
    assert rates_from(step, schedules(**old), schedules(**new)) == rates


@pytest.mark.parametrize("seed", range(200))
def test_the_rate_never_jumps_and_a_second_stop_changes_nothing(seed):
    draw = random.Random(seed)

    def any_schedules():
        shape = draw.choice(["linear", "cosine", "constant", "exponential"])
        settings = {"warmup_steps": draw.choice([-1, 3, 9]), "lr_period": draw.choice([-1, 5, 30]), "lr_type": shape}
        return schedules(draw.choice([20, 40, None]), **settings)

    old, new, step = any_schedules(), any_schedules(), draw.randrange(1, 20)
    resumed = new.resumed(old.saved(), step, DIRECTORY)
    rates = [resumed.followed.lr_at(later) for later in range(step, 70)]
    assert rates[0] == pytest.approx(old.followed.lr_at(step))
    assert 2 - 1e-9 <= min(rates) <= max(rates) <= 10 + 1e-9
    assert new.resumed(resumed.saved(), step + 1, DIRECTORY).followed == resumed.followed


@pytest.mark.parametrize("seed", range(50))
def test_an_extended_wsd_schedule_equals_one_that_was_planned_so(seed):
    draw = random.Random(seed)
    settings = {"lr_init": draw.uniform(0.5, 1), "lr_final": draw.choice([-1, draw.random() / 2]), "lr_type": "wsd"}
    settings |= {"lr_decay_ratio": draw.uniform(0.05, 0.8), "warmup_steps": draw.choice([-1, 2])}
    short, long = schedules(draw.randrange(20, 40), **settings), schedules(draw.randrange(60, 90), **settings)
    start = short.followed.decay_start
    extended = long.resumed(short.saved(), start, DIRECTORY).followed
    rates = [(short.followed if step < start else extended).lr_at(step) for step in range(95)]
    assert rates == [long.followed.lr_at(step) for step in range(95)]
    with pytest.raises(UserError, match=f"saved/decay-start-step={start}.ckpt"):
        long.resumed(short.saved(), start + 1, DIRECTORY)


@pytest.mark.parametrize(("step", "expected"), [(6, [5, 4.5, 4]), (8, [1, 1, 1])])
def test_a_longer_wsd_run_can_go_on_from_its_decay_as_it_is_told(step, expected):
    short = schedules(lr_final=-1, **WSD)
    with pytest.raises(UserError) as refusal:
        schedules(16, lr_final=-1, **WSD).resumed(short.saved(), step, DIRECTORY)
    lr_type, lr_final = re.search(r"--model.lr_type=(\w+) --model.lr_final=(.+)", str(refusal.value)).groups()
    assert rates_from(step, short, schedules(16, lr_type=lr_type, lr_final=float(lr_final)), 3) == expected


def test_a_rate_that_has_reached_zero_cannot_go_on():
    finished = schedules(lr_final=0)
    with pytest.raises(UserError, match=r"decayed to 0(.|\n)*--model.lr_final=1,"):
        schedules(20, lr_final=0).resumed(finished.saved(), 8, DIRECTORY)
    assert rates_from(8, finished, schedules(20, lr_final=1)) == [1] * 5


def test_a_longer_run_does_not_cut_its_samples_again():
    old, new = (schedules(total, seq_len_warmup_ratio=0.25) for total in (8, 80))
    assert new.length.limit(4) < 100
    assert new.resumed(old.saved(), 4, DIRECTORY).length.limit(4) is None


def test_a_checkpoint_that_holds_only_its_rate():
    assert schedules().resumed_at_lr(6.0, 4) == schedules()
    assert schedules(20).resumed_at_lr(6.0, 4).followed.lr_at(5) == pytest.approx(5.75)
    assert schedules(lr_init=4).resumed_at_lr(6.0, 4).followed.lr_at(4) == pytest.approx(3)
