"""A run keeps 16-bit copies of its weights through a step only where they fit, and callbacks do not notice."""

from infctx.ops import devices, matmul, step_weights
from infctx.training import sizing
from tests.models import worst_error


def test_without_room_each_pass_casts_anew_to_the_same_result(project, monkeypatch, capsys):
    held, rounded = [], step_weights.rounded
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(step_weights, "rounded", lambda *x: held.append(bool(step_weights._copies)) or rounded(*x))
    expected = project.fit("--trainer.precision=bf16").update()
    assert "WKV backend cpp, all fused kernels, weights cast once a step" in capsys.readouterr().out
    assert held[-1]
    assert not step_weights._copies

    held.clear()
    monkeypatch.setattr(sizing, "free_on", lambda *_: 1e6)
    assert worst_error(project.fit("--trainer.precision=bf16").update(), expected) == 0
    assert "weights cast in each pass" in capsys.readouterr().out
    assert not any(held)


def test_the_fused_kernels_can_be_turned_off(project, capsys):
    expected = project.fit().update()
    assert 0 < worst_error(project.fit("--model.fused_kernels=false").update(), expected) < 1e-4
    assert "WKV backend cpp, no fused kernels" in capsys.readouterr().out


def test_hooks_get_every_gradient_and_can_change_it(project):
    expected = project.fit().update()
    update = project.save_to("saved", ("HooksGradients", {})).fit().update("saved/last.ckpt")
    assert expected.pop("emb.weight").any()
    assert not update.pop("emb.weight").any()
    assert worst_error(update, expected) < 1e-4


def test_a_callbacks_own_gradients_stay_out_of_the_step(project, monkeypatch):
    in_place, add = [], matmul.add_matmul_
    monkeypatch.setattr(matmul, "add_matmul_", lambda total, *x: in_place.append(total is not None) or add(total, *x))
    expected = project.fit().update()
    assert any(in_place)
    update = project.save_to("saved", ("TakesOwnGradients", {})).fit().update("saved/last.ckpt")
    assert worst_error(update, expected) == 0
