"""The memory's speed, which with the bytes that a step moves gives the least time it can take."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32


@jax.jit
def row_sums(matrix: Float32[Array, "rows n"]) -> Float32[Array, " rows"]:
    return matrix.sum(1)


def read_bandwidth() -> float:
    """Bytes per second, by the fastest of a few ways to read an array that no cache holds."""
    # A GPU reads a gigabyte so fast that the launch would count.
    size = (1 if jax.default_backend() == "cpu" else 2) << 30
    matrix = jnp.ones((size // 4 // 4096, 4096), jnp.float32)
    readers: list[Callable[[], object]] = [lambda: row_sums(matrix).block_until_ready()]
    if jax.default_backend() == "cpu":
        readers.append(lambda: np.asarray(matrix) @ np.ones(4096, np.float32))
    return size / min(min(timeit.repeat(read, number=1, repeat=5)) for read in readers)
