"""Measures the device's memory bandwidth.

Dividing the bytes that some work must move by this bandwidth gives its roofline: the least time
that the work can take.
"""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

_CPU_BYTES = 1 << 30
_GPU_BYTES = 2 << 30  # A GPU reads one gigabyte so fast that the launch would distort the time.
_COLUMNS = 4096


@jax.jit
def row_sums(matrix: Float32[Array, "rows columns"]) -> Float32[Array, " rows"]:
    return matrix.sum(1)


def read_bandwidth() -> float:
    """Return the bytes per second of the fastest way to read an array that no cache can hold."""
    on_cpu = jax.default_backend() == "cpu"
    size = _CPU_BYTES if on_cpu else _GPU_BYTES
    matrix = jnp.ones((size // 4 // _COLUMNS, _COLUMNS), jnp.float32)
    seconds = _best_time(lambda: row_sums(matrix).block_until_ready())
    if on_cpu:
        blas_seconds = _best_time(lambda: np.asarray(matrix) @ np.ones(_COLUMNS, np.float32))
        seconds = min(seconds, blas_seconds)
    return size / seconds


def _best_time(read: Callable[[], object]) -> float:
    return min(timeit.repeat(read, number=1, repeat=5))
