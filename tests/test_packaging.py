"""A wheel and a git URL, each installed by pip into a new environment that is never activated.

To spare the download, an environment gets links to this one's copies of what the wheel requires, and of nothing else.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
EXTRAS = ("bitsandbytes", "deepspeed", "fla", "gguf", "lm_eval", "s3fs", "tensorboard", "wandb")
TEST_TOOLS = ("peft", "pytest", "transformers")

pytestmark = pytest.mark.slow


def run(*command, cwd, status=0, env=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def build(kind, source, out):
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}({str(out)!r})", cwd=source)
    (built,) = out.iterdir()
    return built


def needed_by(requirements, extra="", found=None):
    """The installed distributions, by name and extra, that these lines of metadata lead to."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for its_extra in ("", *requirement.extras):
                if (key := (canonicalize_name(requirement.name), its_extra)) not in found:
                    found[key] = metadata.distribution(requirement.name)
                    needed_by(found[key].requires, its_extra, found)
    return found


class Environment:
    def __init__(self, folder, requirements, cache):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.python, self.infctx = folder / "bin/python", folder / "bin/infctx"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for distribution in needed_by(requirements).values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(distribution.locate_file(name))
        shutil.copy(Path(sysconfig.get_path("scripts"), "ninja"), folder / "bin")

        unset = ("VIRTUAL_ENV", "PYTHONPATH", "INFCTX_PREBUILT_DIR")
        self.variables = {name: value for name, value in os.environ.items() if name not in unset}
        path = [entry for entry in os.get_exec_path() if entry != sysconfig.get_path("scripts")]
        self.variables |= {"PATH": os.pathsep.join(path), "INFCTX_CACHE_DIR": str(cache)}

    def install(self, source):
        # Without an index pip still checks every requirement, and cannot replace a linked package.
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", self.python]
        self.run(*pip, "install", "--no-index", "--no-build-isolation", "--no-cache-dir", source, cwd=self.folder)

    def run(self, *command, cwd, status=0):
        return run(*command, cwd=cwd, status=status, env=self.variables)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as it would be committed, in a repository of its own."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git clone")
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def unpacked_sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", clone, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


@pytest.fixture(scope="module")
def wheel(unpacked_sdist, tmp_path_factory):
    """From the source archive, as a release is made."""
    return build("wheel", unpacked_sdist, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def wheel_metadata(wheel):
    (folder,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return metadata.PathDistribution(folder)


@pytest.fixture(scope="module")
def environments(clone, wheel, wheel_metadata, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")  # Empty, so that the first run builds from the installed sources.
    names = ("wheel", "git", "libraries")
    made = {name: Environment(tmp_path_factory.mktemp(name), wheel_metadata.requires, cache) for name in names}
    made["wheel"].install(wheel)
    made["git"].install(f"git+{clone.as_uri()}")
    return made


def test_the_archives_are_whole(clone, unpacked_sdist, wheel):
    committed = set(run("git", "ls-files", "-z", cwd=clone).split("\0")) - {""}
    assert {name for name in committed - files_in(unpacked_sdist) if not name.startswith(".ci/")} == {".gitignore"}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {name for name in committed if name.startswith("infctx/")}
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_tested_versions_are_within_the_declared_ranges(wheel_metadata):
    text = "".join((ROOT / name).read_text() for name in ("requirements.txt", "requirements-dev.txt"))
    lines = re.findall(r"(?m)^\S+==[^\s;]+", text)
    pins = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in map(Requirement, lines)}
    pins["fla-core"] = re.search(r"fla-core==(\S+)", (ROOT / "Makefile").read_text())[1]
    for requirement in map(Requirement, wheel_metadata.requires):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_base_install_has_no_extras_and_every_module_imports(environments, tmp_path):
    script = f"""
import importlib, importlib.util, pathlib, infctx
print("present:", [name for name in {EXTRAS + TEST_TOOLS} if importlib.util.find_spec(name)])
package = pathlib.Path(infctx.__file__).parent
print("from:", package)
for path in sorted(package.rglob("*.py")):
    name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        print("needs:", error.name.partition(".")[0])
"""
    environment = environments["wheel"]
    output = environment.run(environment.python, "-c", script, cwd=tmp_path)
    assert f"present: []\nfrom: {environment.packages / 'infctx'}\n" in output
    assert set(re.findall(r"needs: (\S+)", output)) <= set(EXTRAS)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_on_the_cpp_kernels(environments, source, tmp_path):
    environment = environments[source]
    output = environment.run(environment.infctx, "demo", "--steps=4", cwd=tmp_path)
    assert "WKV backend cpp" in output
    before, after = re.search(r"held-out text: (\S+) before training, (\S+) after", output).groups()
    assert float(after) < float(before)


@pytest.mark.parametrize("folder", [".", "RWKV-v5"])
def test_the_launcher_trains_from_its_own_directory_without_an_install(environments, clone, project, folder):
    environment = environments["libraries"]
    arguments = project.arguments("--trainer.max_steps=1")
    shutil.copytree(project.folder, clone / folder, dirs_exist_ok=True)
    output = environment.run(environment.python, "lightning_trainer.py", "fit", *arguments, cwd=clone / folder)
    assert "WKV backend cpp" in output
    assert (clone / folder / project.last_checkpoint.relative_to(project.folder)).exists()


def test_every_script_finds_the_package_of_its_clone(environments, clone, tmp_path):
    environment = environments["libraries"]
    scripts = {*clone.glob("*.py"), *clone.glob("RWKV-v5/*.py")}
    assert len(scripts) > 2
    for script in scripts:
        assert "usage:" in environment.run(environment.python, script, "--help", cwd=tmp_path)
