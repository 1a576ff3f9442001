"""Compiles for an H100 on a machine that has none. Needs the `deviceless` extra."""

import re
import subprocess
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

# The H100 SXM's published limits, as a text form of XLA's GpuTargetConfigProto.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12} "
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _LIMITS.items())}}}"
)


def compile_for_h100(function, shapes, donate):
    pytest.importorskip("jax_cuda13_plugin")
    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=_TARGET, topology="1x1x1"
    ).devices
    mesh = jax.sharding.Mesh([device], ("card",))
    whole = jax.NamedSharding(mesh, jax.P())
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), shapes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, donate_argnums=donate).lower(*placed).compile()


def spilled_bytes(ptx):
    """What `ptxas` cannot keep in registers, when it makes sm_90a machine code of a kernel."""
    roots = map(Path, pytest.importorskip("nvidia").__path__)
    (ptxas, *_) = (path for root in roots for path in root.glob("*/bin/ptxas"))
    command = [ptxas, "--verbose", "--gpu-name=sm_90a", f"--output-file={ptx}.cubin", ptx]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])
