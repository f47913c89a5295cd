"""`python -m infctx.cli.prebuild`: fill the cache with the native libraries ahead of a run. It needs no GPU."""

import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from infctx.cli import run
from infctx.cli.parser import ShortErrors
from infctx.errors import UserError
from infctx.native_build import BuildError, cache_library, cache_target
from infctx.ops.cuda import compiler

USUAL_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
_X86_CAPABILITIES = ("DEFAULT", "AVX2", "AVX512")


def prebuild(arguments: list[str]) -> None:
    parser = ShortErrors(
        prog="python -m infctx.cli.prebuild",
        description="Build the C++ kernels and the World tokenizer's encoder into the cache (INFCTX_CACHE_DIR).",
    )
    parser.add_argument(
        "--cuda",
        nargs="*",
        metavar="ARCHITECTURE",
        help="also the CUDA kernels of WKV, for cards such as sm_90 or 9.0; "
        f"without a name, for those of {', '.join(USUAL_ARCHITECTURES)} that NVRTC knows",
    )
    args = parser.parse_args(arguments)
    try:
        for what, path in _build([] if args.cuda is None else _choose_architectures(args.cuda)):
            print(f"{what}: {path}", flush=True)
    except BuildError as error:
        raise UserError(f"The kernels cannot be built ahead: {error}.") from error


def _choose_architectures(arguments: list[str]) -> list[str]:
    named = []
    for text in re.findall(r"[^\s,;]+", " ".join(arguments)):  # A Docker build argument holds several names.
        if not (match := re.fullmatch(r"sm_(\d{2,3})|(\d{1,2}\.\d)", text)):
            raise UserError(f"--cuda takes architectures such as sm_90 or 9.0, not {text!r}.")
        named.append(f"sm_{match[1] or match[2].replace('.', '')}")
    known = [f"sm_{number}" for number in compiler.known_architectures()]
    wanted = list(dict.fromkeys(named or USUAL_ARCHITECTURES))
    chosen = [name for name in wanted if name in known]
    if unknown := ", ".join(name for name in wanted if name not in known):
        if named or not chosen:
            raise UserError(
                f"This NVRTC does not build for {unknown}. Choose from {', '.join(known)}, or use another CUDA version."
            )
        print(f"This NVRTC does not build for {unknown}. Going on with the others.")
    return chosen


def _build(architectures: list[str]) -> Iterator[tuple[str, Path]]:
    from infctx.ops import cpu_library
    from infctx.tokenizer import world

    # These come first, since they need no C++ compiler.
    for architecture in architectures:
        for program in _cuda_programs(divmod(int(architecture.removeprefix("sm_")), 10)):
            yield f"CUDA kernels, {architecture}", cache_target(compiler.target(program, architecture))
    # The machine that runs them may have another processor than this one.
    for capability in _X86_CAPABILITIES if platform.machine() == "x86_64" else ("DEFAULT",):
        try:
            path = cache_library(cpu_library.recipe(capability, openmp=True))
        except BuildError:  # The run falls back in the same way.
            path = cache_library(cpu_library.recipe(capability, openmp=False))
        yield f"C++ kernels, {capability}", path
    yield "World tokenizer", Path(world.load()._name)


def _cuda_programs(capability: tuple[int, int]) -> list[compiler.Program]:
    """List the programs that do not depend on a model's sizes."""
    import torch

    from infctx.ops.cuda import wkv7_chunked, wkv_recurrent

    programs = [
        program
        for operator in ("wkv4", "wkv6", "wkv7")
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for program in wkv_recurrent.programs(operator, dtype)
    ]
    if capability >= wkv7_chunked.MIN_CAPABILITY:
        programs += [*wkv7_chunked.programs(), *wkv7_chunked.programs(with_reset_state=True)]
    return list(dict.fromkeys(programs))


if __name__ == "__main__":
    run(prebuild, sys.argv[1:])
