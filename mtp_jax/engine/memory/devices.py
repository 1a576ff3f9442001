"""The devices that the engine runs on, and how much of a GPU's memory it may fill."""

import os
import warnings

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import Mesh

from mtp_jax.errors import InputError
from mtp_jax.model.sharding import AXIS

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_DEFAULT_FRACTION = 0.75
_WARN_BELOW = 0.95  # Of the memory that was asked for.


def claim_gpu_memory(utilization: float) -> None:
    """Have JAX reserve this fraction of each GPU, unless it has started or the user has set one."""
    if not backends_are_initialized() and not _fraction_setting():
        set_gpu_memory(utilization)


def set_gpu_memory(fraction: float) -> None:
    """Have JAX reserve this fraction of each GPU when it starts, whatever was set before."""
    os.environ.pop(_DEPRECATED_FRACTION, None)
    os.environ[_FRACTION] = str(fraction)


def card_bytes() -> int | None:
    """The total memory of one GPU, or None if there is no GPU."""
    reserved = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return round(reserved / _reserved_fraction()) if reserved else None


def _fraction_setting() -> str | None:
    return os.environ.get(_FRACTION) or os.environ.get(_DEPRECATED_FRACTION)


def _reserved_fraction() -> float:
    return float(_fraction_setting() or _JAX_DEFAULT_FRACTION)


def gpu_bytes(utilization: float, devices: int = 1) -> int | None:
    """The bytes that the engine may fill on each GPU, or None if there is no GPU.

    That is the fraction `utilization` of a GPU's memory, or less if any of them has less free.
    """
    total = card_bytes()
    if not total:
        return None
    reserved = _reserved_fraction()
    if reserved < utilization:
        warnings.warn(
            f"JAX has reserved {reserved:g} of each GPU's memory, less than gpu_memory_utilization="
            f"{utilization:g}; create the LLM before any other use of JAX, or set {_FRACTION}",
            stacklevel=2,
        )
    wanted = int(total * min(utilization, reserved))
    free = min(map(_free_bytes, jax.local_devices()[:devices]))
    if free < _WARN_BELOW * wanted:
        warnings.warn(
            f"only {free / 1e9:.1f} GB of the GPU's memory are free, and gpu_memory_utilization="
            f"{utilization:g} asks for {wanted / 1e9:.1f}; another process or another LLM holds "
            "the rest",
            stacklevel=2,
        )
    return min(wanted, free)


def _free_bytes(card: jax.Device) -> int:
    """What JAX's allocator has left, after this process's arrays and other processes' memory.

    The allocator takes its whole fraction at the first allocation, or less if less is free, and
    reports what it got as its pool. If it is set to grow on demand, only its limit is known.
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
    """The mesh for tensor parallelism over `size` devices, or None for a single device."""
    if size == 1:
        return None
    devices = jax.local_devices()
    if len(devices) < size:
        message = f"tensor_parallel_size={size}, but JAX sees {len(devices)} device(s)"
        if devices[0].platform == "cpu":
            message += f"; JAX_NUM_CPU_DEVICES={size} makes virtual ones"
        raise InputError(message)
    return Mesh(np.array(devices[:size]), (AXIS,))
