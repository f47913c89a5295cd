"""OpenMP's wait policy, in fresh processes without the setting that the tests' conftest makes."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import contention
from tests.project import ROOT

# Stops where torch would be loaded, which is when OpenMP reads its settings.
SPY = """
import os, runpy, sys
class Spy:
    def find_spec(self, name, *_):
        if name == "torch":
            print("policy", os.environ.get("OMP_WAIT_POLICY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Spy())
sys.argv = sys.argv[1:]
try:
    (runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
except SystemExit:
    import torch
"""
# A thread that sleeps between operations gives up its core once for each. One that spins does not.
SLEEPS = """
import glob, os, re, time, torch, infctx
def sleeps():
    files = [name for name in glob.glob("/proc/self/task/*/status") if f"/{os.getpid()}/" not in name]
    return sum(int(re.search(r"\\nvoluntary_ctxt_switches:\\s*(\\d+)", open(name).read())[1]) for name in files)
infctx.load_model("tests/stored/adapter-1/model.pth")
torch.set_num_threads(2)
x = torch.ones(200_000)
before = sleeps()
for _ in range(200):
    x += 1
    time.sleep(0.0005)
print(sleeps() - before)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux only")


def python(code, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | variables
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, env=environment, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("entry", ["infctx", "lightning_trainer.py", "export_checkpoint.py", "RWKV-v5/dragon_test.py"])
def test_the_policy_is_set_before_torch_loads(entry):
    assert "policy PASSIVE" in python(SPY, entry, "--help")


def test_children_inherit_it_and_the_users_setting_stays():
    child = "import os; print(os.environ.get('OMP_WAIT_POLICY'))"
    code = f"import subprocess, sys, infctx; subprocess.run([sys.executable, '-c', {child!r}])"
    settings = ({}, {"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "5000"})
    assert [python(code, **variables).strip() for variables in settings] == ["PASSIVE", "ACTIVE", "None"]


@on_linux
def test_torchs_openmp_then_does_not_spin():
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", python("import infctx, torch", OMP_DISPLAY_ENV="verbose"))) == {
        "0"
    }


@on_linux
@pytest.mark.slow
def test_threads_sleep_although_torch_was_imported_first():
    assert int(python(SLEEPS).split()[-1]) > 50


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, contention.__file__, "--toy", "--steps=1", "--busy=1"]
    row = subprocess.check_output(command, text=True).splitlines()[-1]
    assert re.fullmatch(r"\| 1 \| [\d,]+ \(1\.00\) \|( [\d,]+ \([\d.]+\) \|){2}", row)
