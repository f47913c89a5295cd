"""Runs started as users start them: by Lightning, torchrun, SLURM and MPI."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy

from infctx.training.checkpoint import directory
from tests.project import ROOT, deepspeed, joined, largest_difference
from tests.ranks import free_port
from tests.survival import survive
from tests.training.distributed.test_exactness import check_update

TRAINER = [sys.executable, str(ROOT / "lightning_trainer.py"), "fit"]


@pytest.fixture(autouse=True)
def _one_thread_and_importable_callbacks(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def slurm_tasks(nodes, per_node):
    job = {"SLURM_JOB_ID": 77, "SLURM_JOB_NAME": "rwkv", "SLURM_NODELIST": "127.0.0.1", "SLURM_NNODES": nodes}
    job |= {"SLURM_NTASKS": nodes * per_node, "SLURM_NTASKS_PER_NODE": per_node}
    return [
        job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank // per_node, "SLURM_LOCALID": rank % per_node}
        for rank in range(nodes * per_node)
    ]


@pytest.mark.slow
def test_lightning_starts_the_ranks_and_needs_no_compiler(project, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/nowhere/c++")
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    arguments = project.arguments("--trainer.devices=2", "--trainer.strategy=deepspeed_stage_3_offload")
    assert "CPU Adam did not build" in project.script("lightning_trainer.py", "fit", *arguments).stderr
    check_update(project)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("group", signal.SIGINT, 130, "Stopped by Ctrl-C"),
        ("child", signal.SIGKILL, 1, "Rank 1 was killed by SIGKILL"),
    ],
)
def test_ranks_that_lightning_started_end_together(project, victim, number, status, message):
    arguments = project.arguments("--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.max_epochs=-1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*TRAINER, *arguments], start_new_session=True, **pipes) as run:
        try:
            next(line for line in run.stdout if "Validation loss" in line)
            child = int(Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text())
            os.kill(child if victim == "child" else -run.pid, number)
            output = run.communicate(timeout=60)[0]  # The pipe closes only when the child too is gone.
        finally:
            run.kill()
    assert run.returncode == status, output
    assert message in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_torchrun(project):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = project.arguments("--trainer.devices=2", "--trainer.strategy=deepspeed_stage_2")
    subprocess.run([*command, f"--master-port={free_port()}", *TRAINER[1:], *arguments], check=True, timeout=300)
    check_update(project)


@pytest.mark.slow
def test_mpirun(project):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    arguments = project.arguments("--trainer.devices=2", "--trainer.strategy=deepspeed_stage_1")
    subprocess.run(["mpirun", "-n", "2", *TRAINER, *arguments], check=True, timeout=300)
    check_update(project)


@pytest.mark.slow
def test_slurm_requeues_a_job_whose_time_runs_out(project, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "scontrol was told: $*"\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder}:{os.environ['PATH']}")

    def start(resume="auto"):
        return project.start("zero2", f"--auto-resume-ckpt-dir={resume}", devices=1, nodes=2, ranks=slurm_tasks(2, 1))

    time_is_up = ("Signal", {"number": int(signal.SIGUSR1), "step": 2, "rank": 1})
    project.save_to("unresumed", time_is_up)
    assert "scontrol was told" not in start(resume="null").wait(128 + signal.SIGUSR1).output
    project.save_to("saved", time_is_up)
    assert start().wait(128 + signal.SIGUSR1).output.count("scontrol was told: requeue 77") == 1
    project.save_to()
    start().wait()
    expected = project.update("saved")
    project.config["trainer"] |= {"strategy": "auto", "num_nodes": 1}
    assert largest_difference(project.save_to("alone").fit().update("alone"), expected) < 1e-5


@pytest.mark.parametrize(("tasks", "devices"), [(1, 2), (2, 1)])
def test_the_processes_must_match_the_devices(project, refusal, monkeypatch, tasks, devices):
    for name, value in slurm_tasks(1, tasks)[0].items():
        monkeypatch.setenv(name, str(value))
    message = refusal(project.fit, f"--trainer.devices={devices}")
    assert f"SLURM started {tasks} process(es), but trainer.devices x trainer.num_nodes is {devices}" in message


def test_slurm_needs_the_tasks_per_node(project, refusal, monkeypatch):
    for name, value in slurm_tasks(1, 4)[0].items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE")
    assert "--ntasks=4 but no --ntasks-per-node" in refusal(project.fit, "--trainer.devices=4")


def own_disk_on_the_second_node():
    directory._NETWORK_CACHE_SECONDS = 1
    if os.environ["NODE_RANK"] == "1":
        exists = Path.exists
        Path.exists = lambda path: "saved" not in path.parts and exists(path)


@pytest.mark.slow
def test_shards_need_a_shared_directory(project):
    job = project.save_to().start("zero1", devices=1, nodes=2, before=own_disk_on_the_second_node).wait(2)
    assert "Node 1 does not see the first node's" in job.output


@pytest.mark.slow
def test_deepspeeds_cpu_adam_is_exact_and_resumes_to_the_bit(project):
    project.start("deepspeed_stage_2_offload").wait(seconds=900)
    assert "did not build" not in Path("rank0.log").read_text()
    check_update(project)
    project.config["trainer"] |= {"max_epochs": 5}
    project.config["model"] |= {"lr_init": 1e-2, "adam_eps": 1e-8}
    project.save_to("whole", every_n_train_steps=11, save_top_k=-1).start("deepspeed_stage_3_offload").wait()
    project.save_to("resumed").start("deepspeed_stage_3_offload", "--ckpt_path=whole/epoch=3-step=11.ckpt").wait()
    assert largest_difference(project.update("resumed"), project.update("whole")) == 0


@pytest.mark.slow
def test_the_specs_own_strategy(project, assets):
    overrides = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_steps=2", "--model.ctx_len=16"]
    paths = ["--model.load_model=model.pth", "--data.data_path=data", "--trainer.callbacks.init_args.dirpath=saved"]
    result = project.script(
        "lightning_trainer.py", "fit", "-c", assets / "spec/config-example.yaml", *overrides, *paths
    )
    assert "2 x cpu, deepspeed_stage_2_offload" in result.stdout
    project.script("export_checkpoint.py", "saved/last.ckpt", "fp32")
    assert 1e-4 < joined(project.update("saved/last.ckpt/rwkv_model.pth")).abs().max() < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "zero2"])
def test_sigkill(project, strategy):
    survive(project, strategy, kills=3)


@pytest.mark.parametrize(
    ("strategy", "override", "message"),
    [
        ("deepspeed_stage_2", "--trainer.precision=64", "no 64-bit training"),
        ("deepspeed_stage_2", "--trainer.gradient_clip_algorithm=value", "clips by norm only"),
        ("deepspeed_stage_3_offload_nvme", "", "offload_optimizer to NVMe"),
        ("fsdp_cpu_offload", "", "must be one of"),
        ({"class_path": "FSDPStrategy", "init_args": {"cpu_offload": True}}, "", "deepspeed_stage_3_offload"),
        (deepspeed(0), "", "stage of 1, 2 or 3"),
        (deepspeed(2) | {"init_args": {"config": "nowhere.json"}}, "", "nowhere.json"),
        (deepspeed(2) | {"init_args": {"config": "config.yml"}}, "", "'config.yml' is not valid JSON"),
        (deepspeed(2, zero_optimization={"stage": 2, "overlap_com": True}), "", "overlap_com"),
    ],
)
def test_settings_that_cannot_work(project, refusal, strategy, override, message):
    project.config["trainer"]["strategy"] = strategy
    assert message in refusal(project.fit, *override.split())


class OwnStrategy(DeepSpeedStrategy):
    pass


def test_without_the_extra(project, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    for strategy in ("deepspeed_stage_1", deepspeed(2), {"class_path": f"{__name__}.OwnStrategy"}):
        project.config["trainer"]["strategy"] = strategy
        assert 'pip install "deepspeed~=' in refusal(project.fit)
