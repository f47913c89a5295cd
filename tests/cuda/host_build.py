"""Builds CUDA programs with the C++ compiler, against the host shim, into the usual cache."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from infctx.native_build import Target, cache_target, find_compiler
from infctx.ops.cuda import compiler

HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-exceptions", "-fPIC", "-pipe")
_LINE_MARKER = re.compile(r'(?m)^# (\d+) "([^"]*)"(.*)$')
_KERNEL = re.compile(r'static_assert\(\(([^;]*)\) > 0, "kernel"\);\s*static void\s+(\w+)')


def _run(*arguments, folder=HERE):
    result = subprocess.run([*find_compiler("CXX", ("g++",)), *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def _version(_variable):
    return _run("--version")


def build(name, text, flags, link_flags=("-shared",)):
    """The file that preprocessed `text` compiles to. So only a change in what a source includes builds it again."""

    def make(work, _):
        (work / "source.ii").write_text(text)
        _run(*_FLAGS, *flags, "-c", "source.ii", folder=work)
        _run("source.o", *link_flags, "-o", "built", folder=work)
        return work / "built"

    return cache_target(Target(name, (_version(os.environ.get("CXX")), _FLAGS, flags, link_flags, text), ".so", make))


def preprocess(source, *flags, folder=HERE):
    """The text with its includes, whose names are made the same in every clone."""
    text = _run(*_FLAGS, "-E", "-fno-working-directory", "-I.", f"-I{HERE}", *flags, "-xc++", source, folder=folder)
    return _LINE_MARKER.sub(lambda m: f'# {m[1]} "{os.path.normpath(m[2]).removeprefix(f"{HERE}/")}"{m[3]}', text)


@functools.cache
def scheduler():
    return build("scheduler", preprocess("scheduler.cpp"), ("-O2",))


@functools.cache
def replayer(sanitizer):
    text = preprocess("replay.cpp", *["-DUNDER_THREAD_SANITIZER"] * (sanitizer == "thread"))
    # A loop that became a call of memcpy would be seen by the sanitizer.
    return build("replay", text, ("-O2", "-fno-builtin"), ("-rdynamic", f"-fsanitize={sanitizer}", "-ldl"))


def emulated(program, fault=None, sanitizer=None):
    """A library with a `shim::Kernel` named kernel_NAME for each kernel. `fault` is (file, old text, new text)."""
    return _emulated(program, fault if fault and fault[0] in _files(program) else None, sanitizer)


@functools.cache
def _files(program):
    return program.files()


@functools.cache
def _emulated(program, fault, sanitizer):
    if fault is None:
        text = preprocess(program.source, *program.flags(), folder=compiler.SOURCES)
    else:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(compiler.SOURCES, folder, dirs_exist_ok=True)
            path, (old, new) = Path(folder, fault[0]), fault[1:]
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new, 1))
            text = preprocess(program.source, *program.flags(), folder=folder)
    for threads, name in _KERNEL.findall(_LINE_MARKER.sub("", text)):
        text += f'extern "C" __attribute__((visibility("default"))) const shim::Kernel kernel_{name} = '
        text += f"shim::describe<{name}>({name}, {threads});\n"
    checks = ("-O0", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
    # Hidden, or programs would share the static variables that stand for shared memory.
    flags = ("-fvisibility=hidden", "-Werror=return-type", *(checks if sanitizer else ("-O1",)))
    return build(f"emulated_{Path(program.source).stem}", text, flags)
