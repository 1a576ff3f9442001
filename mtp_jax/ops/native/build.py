"""Compiles the C++ kernels for this machine, caches the library, and registers it with JAX."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import jaxlib.version

from mtp_jax.errors import first_line
from mtp_jax.utils.cache_folder import cache_folder

PAIRS = "avx512_bf16"
"""The instruction set that multiplies a pair of bfloat16 values in each SIMD lane."""

INSTRUCTION_SETS = (
    ("avx512bw", "avx512_vnni", PAIRS),
    ("avx512bw", "avx512_vnni"),
    ("avx512bw",),
    ("avx2", "avx_vnni"),
    ("avx2", "fma"),
)
"""The targets that the kernels can be built for, fastest first, as /proc/cpuinfo names them."""

SOURCE = Path(__file__).with_name("library.cc")

# Without `-ffp-contract=off`, the compiler could fuse a multiplication and an addition in one
# kernel and not in another that must give the same bits.
_FLAGS = "-std=c++17", "-O3", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", "-w"
_HANDLERS = (
    "multiply",
    "round_and_multiply",
    "multiply_fp8",
    "round_and_multiply_fp8",
    "multiply_panels",
    "round_and_multiply_panels",
    "rough_logits",
    "attention",
    "delta_scan",
    "rounded_delta_scan",
    "delta_rule",
    "transpose",
    "round_and_transpose",
    "transpose_bits",
)
_TIMEOUT_SECONDS = 120
_TRIVIAL_PROGRAM = "#include <optional>\nstd::optional<int> nothing;\n"


@dataclass(frozen=True)
class Unavailable:
    """Why the C++ kernels cannot be used."""

    reason: str  # Completes the sentence "the kernels need ...".
    # False if this machine lacks the instructions or a compiler, which is no fault. True if it has
    # both, so that the kernels should have worked.
    broken: bool


@cache
def load() -> Unavailable | None:
    """Register the kernels with JAX, compiling them unless they are cached, or say why not."""
    if not instructions():
        return Unavailable("Linux on a processor with AVX2 or AVX-512", broken=False)
    flags = compiler_flags(instructions())
    try:
        library = _cached_library(flags) or _build_library(flags)
    except (OSError, subprocess.SubprocessError) as error:
        cause = _first_error(error)
        if _compiler_works(flags):
            return Unavailable(f"a successful build, but it failed ({cause})", broken=True)
        return Unavailable(f"a C++17 compiler, as `c++` or in $CXX ({cause})", broken=False)
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"mtp_jax_{name}", handler, platform="cpu")
    return None


def looks_possible() -> bool:
    """A quick guess at whether `load` can build the kernels."""
    return bool(instructions() and (os.environ.get("CXX") or shutil.which("c++")))


@cache
def instructions() -> tuple[str, ...]:
    """Return the fastest of `INSTRUCTION_SETS` that this processor has, or () if it has none."""
    available = processor_flags()
    return next((names for names in INSTRUCTION_SETS if available.issuperset(names)), ())


def processor_flags() -> set[str]:
    """Return the processor's features, or nothing on a system other than Linux."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("flags"):
                return set(line.split())
    return set()


def compiler_flags(instruction_set: tuple[str, ...]) -> list[str]:
    names = *instruction_set, "fma", "f16c"  # Every one of these processors has those too.
    return [*_FLAGS, *(f"-m{name.replace('_', '')}" for name in names)]


def run_compiler(flags: list[str], source: Path, output: Path) -> None:
    """Compile `source`. Raise OSError if there is no compiler, or SubprocessError if it fails."""
    try:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
    except ValueError as error:
        raise OSError(f"$CXX is not a command: {error}") from None
    command = [*compiler, *flags, "-I", jax.ffi.include_dir(), str(source), "-o", str(output)]
    subprocess.run(
        command, check=True, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
    )


def _compiler_works(flags: list[str]) -> bool:
    """Try a trivial program, to tell a missing or outdated compiler from a fault in our source."""
    try:
        with tempfile.TemporaryDirectory() as work:
            source = Path(work, "trivial.cc")
            source.write_text(_TRIVIAL_PROGRAM)
            run_compiler(flags, source, source.with_suffix(".so"))
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def _first_error(error: OSError | subprocess.SubprocessError) -> str:
    if not isinstance(error, subprocess.CalledProcessError):
        return first_line(error)[:200]
    for line in error.stderr.splitlines():
        if "error:" in line:
            return line.removeprefix(f"{SOURCE.parent}/")[:200]
    return f"the compiler exited with status {error.returncode}"


def _cached_library(flags: list[str]) -> ctypes.CDLL | None:
    folder = cache_folder()
    if folder is None:
        return None
    key = _cache_key(flags)
    for file in folder.glob(f"{key}-*.so"):
        with suppress(OSError):
            if file.name == _name_with_digest(key, file):
                return ctypes.CDLL(str(file))
    return None


def _build_library(flags: list[str]) -> ctypes.CDLL:
    """Build in a temporary folder and then rename, so that no process sees a partial file."""
    folder = cache_folder()
    key = _cache_key(flags)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        built = Path(work, key)
        run_compiler(flags, SOURCE, built)
        library = built.replace(Path(folder or work, _name_with_digest(key, built)))
        return ctypes.CDLL(str(library))


def _cache_key(flags: list[str]) -> str:
    headers = sorted(SOURCE.parent.glob("*.h"))
    sources = [file.read_text() for file in (SOURCE, *headers)]
    inputs = sources, jaxlib.version.__version__, flags
    return f"kernels-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


def _name_with_digest(key: str, file: Path) -> str:
    """A library's name ends in its own digest, because loading a damaged library can crash."""
    return f"{key}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"
