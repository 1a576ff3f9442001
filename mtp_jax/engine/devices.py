"""The devices that the engine runs on, and how much of a GPU's memory it may fill."""

import os
import warnings

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import Mesh

from mtp_jax.model.shares import AXIS

_SETTINGS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_DEFAULT = 0.75


def claim_gpu_memory(utilization: float) -> None:
    """Have JAX reserve this share of each GPU, unless it has started or the user has set one."""
    if not backends_are_initialized() and not any(map(os.environ.get, _SETTINGS)):
        os.environ[_SETTINGS[0]] = str(utilization)


def gpu_bytes(utilization: float) -> int | None:
    """`utilization` of a card's memory, as far as JAX can still reach it. None with no GPU."""
    reserved = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    if not reserved:
        return None
    share = float(next(filter(None, map(os.environ.get, _SETTINGS)), _JAX_DEFAULT))
    if share < utilization:
        warnings.warn(
            f"JAX has reserved {share:g} of each GPU's memory, less than gpu_memory_utilization="
            f"{utilization:g}; create the LLM before any other use of JAX, or set {_SETTINGS[0]}",
            stacklevel=2,
        )
    return int(reserved * min(utilization / share, 1))


def make_mesh(size: int) -> Mesh | None:
    """One device needs no mesh."""
    if size == 1:
        return None
    if len(devices := jax.local_devices()) < size:
        hint = f"; JAX_NUM_CPU_DEVICES={size} makes virtual ones" * (devices[0].platform == "cpu")
        raise ValueError(
            f"tensor_parallel_size={size}, but JAX sees {len(devices)} device(s){hint}"
        )
    return Mesh(np.array(devices[:size]), (AXIS,))
