"""Compiles for a GPU on a machine that has none. This needs the `deviceless` extra."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from mtp_jax.errors import InputError
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops import SMS
from mtp_jax.ops.pallas.architecture import SM_90, Architecture, target, targeting
from mtp_jax.tools.plan.thunks import LaunchCounts, count_launches

# An H100's limits, under their names in XLA's GpuTargetConfigProto. Those that differ on other
# cards only guide XLA's choice of fusions.
_LIMITS = {
    "core_count": SMS,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "l2_cache_size": 50 << 20,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3350 * 10**9,
}
_PTXAS_REPORT = re.compile(
    r"function '(\w+?)_mosaic_gpu.*?(\d+) bytes spill stores.*?Used (\d+) reg", re.DOTALL
)
_compiled_for: set[str] = set()


@dataclass(frozen=True)
class KernelResources:
    """What `ptxas` reports for one compiled kernel. Registers are counted per thread."""

    name: str
    registers: int
    spilled_bytes: int


def gpu_mesh(devices: int, memory: int, architecture: Architecture = SM_90) -> Mesh:
    """Return a mesh of GPUs with `memory` bytes each, which can be compiled for but not run on."""
    cuda = next((n for n in (13, 12) if find_spec(f"jax_cuda{n}_plugin")), None)
    if cuda is None or jax.__version_info__ < (0, 11, 2):
        raise InputError(
            "compiling for a GPU needs Python 3.12 or newer and the `deviceless` extra"
        )
    major, minor = architecture.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"{{major: {major} minor: {minor} feature_extension: {features}}}"
    own = {
        "shared_memory_per_block_optin": architecture.shared_bytes,
        "shared_memory_per_core": architecture.shared_bytes + (1 << 10),
        "cuda_compute_capability": capability,
    }
    limits = " ".join(f"{name}: {value}" for name, value in (_LIMITS | own).items())
    # XLA captures CUDA graphs only for a driver and a toolkit that it knows to support them.
    version = {12: "12.9.0", 13: "13.0.0"}[cuda]
    for part in ("driver", "runtime", "compile_time_toolkit"):
        limits += f' {part}_version: "{version}"'
    # With no device to ask, XLA allows a program only four fifths of the stated memory size.
    config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {architecture.name}" '
        f"runtime_version {{major: {cuda}}} dnn_version_info {{major: 9 minor: 12}} "
        f"gpu_device_info {{{limits} device_memory_size: {memory * 5 // 4}}}"
    )
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=config, topology=f"1x1x{devices}"
    )
    return Mesh(np.array(topology.devices), (AXIS,))


@contextmanager
def lowering_for(architecture: Architecture) -> Iterator[None]:
    """Trace and lower kernels for this architecture. One with too much shared memory is an error.

    With no device to ask, Mosaic would assume a Hopper, and it has no public way to be told.
    """
    from jax.experimental.mosaic.gpu import core, utils

    with (
        targeting(architecture),
        mock.patch.object(utils, "_infer_arch", return_value=architecture.capability),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", architecture.shared_bytes),
    ):
        yield


def compile_and_report(lowered: Any) -> tuple[Any, LaunchCounts, list[KernelResources]]:
    """Return the compiled program, its launch counts, and the resources of its Pallas kernels.

    Mosaic compiles each kernel only once in a process, so the list leaves out the kernels that an
    earlier program used.
    """
    _keep_to_one_architecture(target().name)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ptxas")
        with _uncached(), _ptxas_output_to(log):
            compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_as_text": True})
        # XLA lists the thunks a second time, under a longer name, if it put any in a CUDA graph.
        listing = max(Path(folder).glob("*.thunk_sequence*.txt"))
        (metadata,) = Path(folder).glob("*.thunk_metadata.txt")
        counts = count_launches(listing.read_text(), metadata.read_text(), compiled.as_text())
        kernels = [
            KernelResources(name, int(registers), int(spilled_bytes))
            for name, spilled_bytes, registers in _PTXAS_REPORT.findall(log.read_text())
        ]
        return compiled, counts, kernels


def _keep_to_one_architecture(name: str) -> None:
    """Mosaic gives `ptxas` the architecture of a process's first compilation in all later ones.

    An older card's kernels would then be assembled for that one with no error.
    """
    if others := _compiled_for - {name}:
        raise InputError(f"this process has compiled for {others.pop()}, so {name} needs a new one")
    _compiled_for.add(name)


@contextmanager
def _uncached() -> Iterator[None]:
    """Turn the compilation cache off, because a cached program writes no dumps."""
    cached = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", cached)
        compilation_cache.reset_cache()


@contextmanager
def _ptxas_output_to(log: Path) -> Iterator[None]:
    """Redirect file descriptor 1, to which Mosaic's C++ code prints the report of `ptxas`.

    Mosaic can also dump the report to a folder, but that triples the time of a compilation.
    """
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        with log.open("wb") as stream, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
            os.dup2(stream.fileno(), 1)
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
