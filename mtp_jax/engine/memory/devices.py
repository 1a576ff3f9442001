"""The devices that the engine runs on, and how much of a GPU's memory it may fill."""

import os
import warnings

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import Mesh

from mtp_jax.errors import InputError
from mtp_jax.model.sharding import AXIS

_SETTINGS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_DEFAULT = 0.75
_WORTH_A_WARNING = 0.95


def claim_gpu_memory(utilization: float) -> None:
    """Have JAX reserve this share of each GPU, unless it has started or the user has set one."""
    if not backends_are_initialized() and not any(map(os.environ.get, _SETTINGS)):
        set_gpu_memory(utilization)


def set_gpu_memory(share: float) -> None:
    """Have JAX reserve this share of each GPU when it starts, whatever was set before."""
    os.environ.pop(_SETTINGS[1], None)
    os.environ[_SETTINGS[0]] = str(share)


def card_bytes() -> int | None:
    """The whole of a card's memory. None with no GPU."""
    reserved = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return round(reserved / _reserved_share()) if reserved else None


def _reserved_share() -> float:
    return float(next(filter(None, map(os.environ.get, _SETTINGS)), _JAX_DEFAULT))


def gpu_bytes(utilization: float, devices: int = 1) -> int | None:
    """`utilization` of a card's memory, as far as it is free on every one. None with no GPU."""
    if not (whole := card_bytes()):
        return None
    share = _reserved_share()
    if share < utilization:
        warnings.warn(
            f"JAX has reserved {share:g} of each GPU's memory, less than gpu_memory_utilization="
            f"{utilization:g}; create the LLM before any other use of JAX, or set {_SETTINGS[0]}",
            stacklevel=2,
        )
    wanted = int(whole * min(utilization, share))
    free = min(map(_free_bytes, jax.local_devices()[:devices]))
    if free < _WORTH_A_WARNING * wanted:
        warnings.warn(
            f"only {free / 1e9:.1f} GB of the GPU's memory are free, and gpu_memory_utilization="
            f"{utilization:g} asks for {wanted / 1e9:.1f}; another process or another LLM holds "
            "the rest",
            stacklevel=2,
        )
    return min(wanted, free)


def _free_bytes(card: jax.Device) -> int:
    """What JAX's allocator has left, after this process's arrays and other processes' memory.

    It takes its whole share at the first allocation, or less if the card has less, and reports
    what it got as its pool. When it is set to grow on demand, only its limit is known.
    """
    jax.device_put(np.zeros(1, np.uint8), card).block_until_ready()
    stats = card.memory_stats()
    on_demand = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()
    held = stats["bytes_limit"]
    if allocator in ("default", "bfc") and not on_demand:
        held = stats.get("pool_bytes") or held
    return held - stats.get("bytes_in_use", 0)


def make_mesh(size: int) -> Mesh | None:
    """One device needs no mesh."""
    if size == 1:
        return None
    if len(devices := jax.local_devices()) < size:
        hint = f"; JAX_NUM_CPU_DEVICES={size} makes virtual ones" * (devices[0].platform == "cpu")
        raise InputError(
            f"tensor_parallel_size={size}, but JAX sees {len(devices)} device(s){hint}"
        )
    return Mesh(np.array(devices[:size]), (AXIS,))
