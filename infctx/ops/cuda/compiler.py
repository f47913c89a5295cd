"""Compile CUDA source with NVRTC, which comes with torch and needs no toolkit or host compiler."""

import functools
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from infctx.errors import first_line
from infctx.native_build import BuildError, Target, read_sources

SOURCES = Path(__file__).parent.parent / "csrc"
# There is no fast math: a decay's error would add up over the sample.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Program:
    """One translation unit. It is compiled on first use, and cached on disk."""

    source: str
    """A path under csrc, such as "cuda/wkv4.cu"."""
    defines: tuple[tuple[str, str | int], ...] = ()

    def flags(self) -> list[str]:
        return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in self.defines]

    def files(self) -> dict[str, bytes]:
        """Return the source and its headers. NVRTC reads them from memory, so the install path does not matter."""
        return read_sources(SOURCES, [self.source])


def version() -> str:
    """Return NVRTC's version. Like the other functions here, this raises BuildError if NVRTC is missing."""
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def known_architectures() -> list[int]:
    """Return the architectures that this NVRTC compiles for, such as 90 for sm_90."""
    return sorted(_nvrtc().nvrtcGetSupportedArchs()[1])


def architecture_for(capability: tuple[int, int]) -> str:
    """Return the GPU's architecture or, if NVRTC is too old for it, a virtual one whose PTX the driver translates."""
    number, known = 10 * capability[0] + capability[1], known_architectures()
    if number < known[0]:
        raise BuildError(f"NVRTC {version()} no longer compiles for sm_{number} (take a torch for an older CUDA)")
    if number in known:
        return f"sm_{number}"
    # Take only the first of a generation: other GPUs may not be compatible with a later one, such as 10.1.
    return f"compute_{max((other for other in known if other < number and other % 10 == 0), default=known[0])}"


def target(program: Program, architecture: str) -> Target:
    """Return the build target for the program's cubin, or for its PTX on a virtual architecture."""
    name, suffix = f"{Path(program.source).stem}_{architecture}", ".ptx" if _is_virtual(architecture) else ".cubin"

    def make(work: Path, failure_log: Path) -> Path:
        image, log = translate(program, architecture)
        if not image:
            failure_log.write_text(log, encoding="utf-8")
            raise BuildError(f"NVRTC {version()} failed to build {name} (see {failure_log})")
        (work / name).write_bytes(image)
        return work / name

    return Target(name, (version(), _OPTIONS, program.flags(), program.files()), suffix, make)


def translate(program: Program, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """Compile a program, and return its image (empty on failure) and the compiler's log."""
    nvrtc = _nvrtc()
    options = [*_OPTIONS, f"--gpu-architecture={architecture}", *program.flags(), *extra_options]
    if tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache would start the driver, and store a second copy.
    files, source = program.files(), f'#include "{program.source}"\n'.encode()
    _, unit = nvrtc.nvrtcCreateProgram(source, b"program", len(files), [*files.values()], [*map(str.encode, files)])

    def output(kind: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(unit)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(unit, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [*map(str.encode, options)])
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return b"", f"{status.name}\n{log}"
        return output("PTX" if _is_virtual(architecture) else "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _is_virtual(architecture: str) -> bool:
    return architecture.startswith("compute_")


@functools.cache
def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except ImportError as error:
        raise BuildError(f"{first_line(error)} (pip install cuda-bindings)") from error
    except RuntimeError as error:
        raise BuildError(
            f"NVRTC, which comes with pip's CUDA builds of torch, was not found ({first_line(error)})"
        ) from error
    return nvrtc
