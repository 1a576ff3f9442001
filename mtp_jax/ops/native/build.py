"""Compiling the kernels once for this machine, and handing them to JAX."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib.version

from mtp_jax.errors import first_line
from mtp_jax.utils.cache_folder import cache_folder

_SOURCE = Path(__file__).with_name("library.cc")
_FLAGS = "-std=c++17", "-O3", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", "-w"
PAIRS = "avx512_bf16"
"""The instructions that multiply two bfloat16 values in each lane."""
_INSTRUCTIONS = ("avx512f", PAIRS), ("avx512f",), ("avx2", "fma")  # The best first.
_HANDLERS = "multiply", "round_and_multiply", "attention", "delta_prefill", "delta_rule"
_SECONDS = 120


@cache
def unsupported_reason() -> str | None:
    """Load the kernels, or say what they need that this machine lacks."""
    if not instructions():
        return "Linux on a processor with AVX2 or AVX-512"
    try:
        library = _library([*_FLAGS, *(f"-m{name.replace('_', '')}" for name in instructions())])
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if "error" in line] or [str(error)]
        return f"a C++17 compiler that can build them ({causes[0]:.200})"
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"a C++17 compiler, as `c++` or in $CXX ({first_line(error):.200})"
    for name in [*_HANDLERS, *["multiply_blocks"] * (PAIRS in instructions())]:
        handler = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"mtp_jax_{name}", handler, platform="cpu")
    return None


@cache
def instructions() -> tuple[str, ...]:
    """Those that the kernels are built for; none, if the processor has too few."""
    return next((x for x in _INSTRUCTIONS if _processor_flags().issuperset(x)), ())


def _processor_flags() -> set[str]:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())
    return set()


def _library(flags: list[str]) -> ctypes.CDLL:
    sources = [file.read_text() for file in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h")))]
    recipe = sources, jaxlib.version.__version__, flags
    name = f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
    folder = cache_folder()
    # A file's name ends in its own digest, since loading a damaged library can crash.
    for file in folder.glob(f"{name}-*.so") if folder else ():
        with suppress(OSError):
            if file.name == _sealed(name, file):
                return ctypes.CDLL(str(file))
    with tempfile.TemporaryDirectory(dir=folder) as work:
        built = Path(work, name)
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, *flags, "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=_SECONDS)
        return ctypes.CDLL(str(built.replace(Path(folder or work, _sealed(name, built)))))


def _sealed(name: str, file: Path) -> str:
    return f"{name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"
