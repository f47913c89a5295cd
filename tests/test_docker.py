"""What can be checked of the image without a Docker engine, above all that a run finds the kernels built ahead."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from infctx.cli import run
from infctx.cli.prebuild import _cuda_programs, prebuild
from infctx.native_build import Recipe, cache_library, find_compiler, load_library
from infctx.ops import cpu_library
from infctx.ops.cuda import compiler, driver, launch, wkv7_chunked, wkv_recurrent
from infctx.tokenizer import world
from tests.cuda.reports import needs_nvrtc

ROOT = Path(__file__).parent.parent
DOCKERFILE = ROOT / "docker/Dockerfile"


def instructions(kind):
    return re.findall(rf"(?m)^{kind} (.*)", DOCKERFILE.read_text().replace("\\\n", ""))


def program(name):
    folder = os.environ.get("INFCTX_TEST_LINTERS")
    if not (path := shutil.which(name, path=folder)):
        assert not folder, f"{name} is not in INFCTX_TEST_LINTERS"
        pytest.skip(f"{name} is not installed")
    return path


def test_the_dockerfile_passes_its_linter():
    result = subprocess.run([program("dockerfile-utils"), "lint", DOCKERFILE], capture_output=True, text=True)
    assert (result.returncode, (result.stdout + result.stderr).strip()) == (0, "")


def test_its_commands_pass_shellcheck():
    command = [program("shellcheck"), "--shell=sh", "-"]
    result = subprocess.run(command, input="\n".join(instructions("RUN")), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("arguments", "index"),
    [
        ({"CUDA_VERSION": "13.0.2"}, "/whl/cu130"),
        ({"CUDA_VERSION": "12.6.3"}, "/whl/cu126"),
        ({"CUDA_VERSION": "12.6.3", "TORCH_INDEX_URL": "file:///a-mirror"}, "file:///a-mirror"),
    ],
)
def test_torch_follows_the_cuda_version(arguments, index):
    (step,) = (step for step in instructions("RUN") if "--index-url" in step)
    script = f'python3() {{ :; }}; pip() {{ echo "$@"; }}; {step}'
    output = subprocess.check_output(["sh", "-c", script], cwd=ROOT, env={"PATH": os.defpath, **arguments}, text=True)
    assert re.search(rf"--index-url \S*{index} torch==[\d.]+\n", output)


def test_the_image_has_the_fla_that_is_tested():
    in_image, tested = (re.search(r"fla-core==\S+", path.read_text())[0] for path in (DOCKERFILE, ROOT / "Makefile"))
    assert in_image == tested


def test_the_manual_names_every_build_argument():
    documented = re.findall(r"(?m)^\| `([A-Z_]+)` \|", (ROOT / "docker/README.md").read_text())
    assert set(documented) == {argument.partition("=")[0] for argument in instructions("ARG")}


def test_a_users_files_stay_out_of_the_image(tmp_path):
    from docker.utils import exclude_paths

    wanted = {"pyproject.toml", "README.md", "requirements.txt", "infctx/ops/csrc/cuda/wkv4.cu", "recipes/base.yaml"}
    wanted |= {"benchmarks/kernels.py", "RWKV-v5/lightning_trainer.py", "infctx/recipes/base.yaml"}
    private = {".env", ".git/config", ".venv/bin/python", "model.pth", "RWKV-v5/model.pth", "recipes/my-chats.jsonl"}
    for name in wanted | private | {"infctx/ops/__pycache__/build.pyc"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert {name for name in exclude_paths(str(tmp_path), patterns) if (tmp_path / name).is_file()} == wanted


def test_a_prebuilt_library_serves_only_while_it_is_whole_and_current(tmp_path, monkeypatch):
    source = tmp_path / "source/main.cpp"
    source.parent.mkdir()
    source.write_text('extern "C" int answer() { return 42; }')
    recipe = Recipe("answer", find_compiler("CXX", ["c++"]), source.parent, (source.name,), ("-fPIC",))
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "prebuilt"))
    prebuilt = cache_library(recipe)
    assert prebuilt.stat().st_mode & 0o044 == source.stat().st_mode & 0o044  # Others can read it, as umask allows.

    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("INFCTX_PREBUILT_DIR", str(tmp_path / "prebuilt"))
    assert load_library(recipe)._name == str(prebuilt)
    assert not (tmp_path / "cache").exists()

    original = source.read_text()
    source.write_text(original.replace("42", "43"))
    assert load_library(recipe).answer() == 43

    source.write_text(original)
    prebuilt.unlink()  # This process has it mapped.
    prebuilt.write_bytes(b"damaged")
    assert Path(load_library(recipe)._name).parent == tmp_path / "cache/kernels"


@pytest.fixture
def old_nvrtc(monkeypatch):
    """Knows two architectures, and fails to compile."""
    monkeypatch.setattr(compiler, "version", lambda: "11.0")
    monkeypatch.setattr(compiler, "known_architectures", lambda: [70, 80])
    monkeypatch.setattr(compiler, "translate", lambda *_: (b"", "an error"))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["sm_80", "hopper"], "such as sm_90 or 9.0, not 'hopper'"),
        (["sm_90a"], "not 'sm_90a'"),
        (["8.0;12.0 sm_90"], "does not build for sm_120, sm_90. Choose from sm_70, sm_80"),
    ],
)
def test_a_wrong_architecture_is_refused_before_any_build(names, cause, old_nvrtc, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    assert cause in refusal(run, prebuild, ["--cuda", *names])
    assert not (tmp_path / "cache").exists()


def test_an_unwritable_cache_is_an_error(refusal, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()  # A file in the folder's place stops root too.
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    assert f"could not be built in {tmp_path / 'cache'}" in refusal(run, prebuild, [])


def test_the_default_list_is_cut_to_what_nvrtc_knows_and_a_failed_build_is_an_error(
    old_nvrtc, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        run(prebuild, ["--cuda", ""])
    printed = capsys.readouterr()
    assert "does not build for sm_75, sm_86, sm_89, sm_90, sm_100, sm_120." in printed.out
    log = re.search(r"failed to build wkv4_sm_80 \(see (.*)\)", printed.err)[1]
    assert Path(log).read_text() == "an error"


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_what_is_built_ahead_is_what_the_card_can_run(capability):
    programs = _cuda_programs(capability)
    assert len(set(programs)) == len(programs)
    assert set(wkv_recurrent.programs("wkv6", torch.float32)) <= set(programs)
    assert (wkv7_chunked.programs(with_reset_state=True)[0] in programs) == (capability >= (8, 0))


@pytest.fixture
def forget_libraries():
    def forget():
        for loader in (cpu_library.load, launch._load, world.load):
            loader.cache_clear()

    forget()
    yield forget
    forget()


@pytest.mark.slow
def test_a_run_finds_what_the_dockerfile_builds_ahead(forget_libraries, capsys, tmp_path, monkeypatch):
    needs_nvrtc()
    programs = wkv_recurrent.programs("wkv4", torch.float16)
    monkeypatch.setattr("infctx.cli.prebuild._cuda_programs", lambda _: programs)  # The test above covers the list.
    (step,) = (step for step in instructions("RUN") if prebuild.__module__ in step)
    prebuild(shlex.split(step.partition(prebuild.__module__)[2].replace("${CUDA_ARCHITECTURES}", "7.5")))
    # The usual cache spares the C++ builds. Only what the command reports goes on from there.
    prebuilt = tmp_path / "prebuilt/kernels"
    prebuilt.mkdir(parents=True)
    for line in capsys.readouterr().out.splitlines():
        shutil.copy(line.partition(": ")[2], prebuilt)

    monkeypatch.setenv("INFCTX_PREBUILT_DIR", str(prebuilt.parent))
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(launch, "_card", lambda ordinal: launch.Card("T4", (7, 5), 40))
    monkeypatch.setattr(driver, "Module", lambda image, ordinal: image)
    forget_libraries()
    for program in programs:
        assert launch.load(program, torch.device("cuda:0")).startswith(b"\x7fELF")
    loaded = [world.load()]
    for capability in ("AVX512", "AVX2", "DEFAULT") if platform.machine() == "x86_64" else ("SVE256",):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        forget_libraries()
        loaded.append(cpu_library.load())
    assert sorted(Path(library._name) for library in loaded) == sorted(prebuilt.glob("*.so"))
    assert not (tmp_path / "cache").exists()
