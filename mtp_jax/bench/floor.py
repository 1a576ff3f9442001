"""The memory's speed, which with the bytes that a step moves gives the least time it can take."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def read_bandwidth(size: int = 1 << 30) -> float:
    """Bytes per second, by the fastest of a few ways to read an array that no cache holds."""
    matrix = jnp.ones((size // 4 // 4096, 4096), jnp.float32)
    row_sums = jax.jit(lambda x: x.sum(1))
    readers: list[Callable[[], object]] = [lambda: row_sums(matrix).block_until_ready()]
    if jax.default_backend() == "cpu":
        readers.append(lambda: np.asarray(matrix) @ np.ones(4096, np.float32))
    return size / min(min(timeit.repeat(read, number=1, repeat=5)) for read in readers)
