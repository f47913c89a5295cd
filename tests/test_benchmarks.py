import os
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks import kernels, prepare, probe, recall, resuming, speed, tuning
from benchmarks.memory import measure
from infctx.ops import native
from infctx.ops.fused.formulas import SoftmaxLoss
from infctx.ops.fused.kernels import CpuKernel
from tests.cuda.emulation import emulated_gpu

# Runs the script as if nothing but torch were installed, and ninja for the C++ kernels.
BARE = """
import runpy, sys
for name in "numpy lightning datasets pyarrow yaml jsonargparse tokenizers".split():
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_sample():
    (short, _), (long, _) = (measure("v7", length, []) for length in (8192, 131072))
    assert long < 1.15 * short


@pytest.mark.slow
def test_the_tuning_benchmark(tmp_path):
    command = [sys.executable, tuning.__file__, "--device", "cpu", "--toy"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.replace(",", "").split(" | ") for line in result.stdout.splitlines()[-len(tuning.METHODS) :]]
    assert [row[0].removeprefix("| ") for row in rows] == list(tuning.METHODS)
    full, lora, nf4, state = (int(row[1]) for row in rows)
    assert full > lora == nf4 > state == 2 * 64 * 64
    assert all(100 < float(row[2].removesuffix(" MB")) < 4000 for row in rows)


@pytest.mark.slow
def test_the_kernel_benchmark_needs_only_torch_and_a_compiler(tmp_path):
    for tool in ("c++", "as", "ld"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    environment = os.environ | {"PATH": str(tmp_path), "INFCTX_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", BARE, kernels.__file__, "--device", "cpu", "--toy"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("tokens/s") == 6
    assert "All checks passed" in result.stdout


@pytest.mark.slow
def test_the_kernel_benchmark_on_the_emulated_gpu(capsys):
    with emulated_gpu():
        status = kernels.main(["--device", "cpu", "--toy"])
    output = capsys.readouterr().out
    assert (status, "FAILED" in output) == (0, False), output
    assert "| cuda_chunked | cuda_recurrent | fla | torch | cuda_chunked without spans |" in output
    assert "WKV backend cuda_chunked, all fused kernels" in output
    assert output.count("tokens/s") == 10


def test_the_kernel_benchmark_fails_if_a_kernel_is_wrong(monkeypatch, capsys):
    wkv, launch = native.wkv, CpuKernel.launch
    monkeypatch.setattr(native, "wkv", lambda x: wkv(x._replace(r=1.01 * x.r) if x.operator == "wkv7" else x))

    def launch_with_other_constants(kernel, call, backward):
        launch(
            kernel, call._replace(constants=(0.0, 0.0)) if isinstance(kernel.formula, SoftmaxLoss) else call, backward
        )

    monkeypatch.setattr(CpuKernel, "launch", launch_with_other_constants)
    monkeypatch.setattr(kernels.Checks, "defaults", lambda _: [])
    assert kernels.main(["--device", "cpu", "--toy", "--only", "checks"]) == 1
    failed = {line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if "FAILED (" in line}
    assert failed == {"| 7", "| SoftmaxLoss(256)"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_prepare_benchmark(capsys):
    prepare.main(["--megabytes", "1.5"])
    assert [line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[2:]] == ["many", "one"]


@pytest.mark.slow
def test_the_resuming_benchmark(capsys):
    resuming.main(["--kept", "1", "3", "--repeats=1"])
    assert "beside 3: ratio" in capsys.readouterr().out


@pytest.mark.slow
def test_the_speed_benchmark(tmp_path):
    options = ["--toy", "--device=cpu", "--archs=v7", "--shapes=tiny", "--only", "shapes", "lengths"]
    results = speed.main([*options, f"--out={tmp_path}"])
    assert [row["grad_cp"] for row in results["shapes"]] == [False, True]
    assert [round(row["seconds"] * row["tokens_per_second"]) for row in results["lengths"]] == [256, 512]
    assert {path.name for path in tmp_path.iterdir()} == {"speed.json", "speed.png"}


def test_the_speed_benchmark_refuses_bf16_on_a_cpu_that_would_run_it_in_fp32(monkeypatch, capsys):
    monkeypatch.setattr(speed, "cpu_has_bf16", lambda: False)
    with pytest.raises(SystemExit):
        speed.main(["--device=cpu", "--precision=bf16"])
    assert "no bf16 instructions" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_peak_is_the_fastest_matmul(monkeypatch, dtype):
    def rate(matmul, least_flop):
        assert matmul.call().dtype == dtype
        return 2.0 if matmul.name == "mm 4x8x16" else 1.0

    monkeypatch.setattr(probe.Matmul, "rate", rate)
    assert probe.fastest_matmul([(8, 8, 8), (4, 8, 16)], 1, torch.device("cpu"), dtype).name == "mm 4x8x16"


@pytest.mark.slow
def test_only_the_exact_gradient_learns_to_recall(tmp_path):
    exact, truncated = recall.main(["--segments=8", "--steps=60", "--seeds=1", f"--out={tmp_path}"])
    assert exact["accuracy"][60] > 0.9
    assert truncated["accuracy"][60] < 0.5
