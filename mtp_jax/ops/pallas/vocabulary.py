"""Helpers with which the sampler's kernels read a row of logits.

A row is cut into runs of 128 tokens, and XLA finds the maximum of each. The largest logits lie in
the runs with the largest maxima, so a kernel seldom has to read the others.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import THREADS, Ref, load_strided

RUN = THREADS
CHUNK = 16 * RUN
"""The number of logits that a kernel holds in its registers at once."""


def padded(x: Float32[Array, "rows vocab"]) -> Float32[Array, "rows padded"]:
    """Pad so far that the maxima of the runs fit the strided layout too."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % (THREADS * RUN))), constant_values=-jnp.inf)


def run_maxima(logits: Float32[Array, "rows padded"]) -> Float32[Array, "rows runs"]:
    return logits.reshape(len(logits), -1, RUN).max(2)


def best_run(maxima: Float32[Array, " runs"], count: int) -> tuple[Array, Int32[Array, ""]]:
    """Return the largest maximum and the first run that has it. That is in range even for NaN."""
    best = maxima.max()
    run = jnp.where(maxima == best, mosaic.strided_iota(len(maxima)), count).min()
    return best, jnp.minimum(run, count - 1)


def sum_over(row: Ref, chunks: Array | int, term: Callable[[Array], Array]) -> Float32[Array, ""]:
    """Sum `term` of the logits in a row's first `chunks`, always in the same order."""

    def add(chunk: Array, sums: Array) -> Array:
        return sums + term(load_strided(row.at[pl.ds(chunk * CHUNK, CHUNK)]))

    zeros = mosaic.filled((CHUNK,), 0, mosaic.strided(CHUNK))
    return lax.fori_loop(0, chunks, add, zeros).sum()
