"""Sampling as two kernels. They loop and branch inside, so the decode step around them need not.

1. `threshold` finds the threshold of top-k and top-p. Its grid is (row).
2. `draw` adds Gumbel noise to the logits that are kept, and takes their maximum. Its grid is (row,
   part of 1,024 tokens), and XLA takes the maximum over the parts.

A program reads only its own row, and a token's noise depends only on the seed, the position and the
token's id, so the result is batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.draw import DrawParams, first_maximum
from mtp_jax.ops.noise import gumbel_of_bits, threefry
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import Ref, load_strided
from mtp_jax.ops.pallas.vocabulary import CHUNK, RUN, best_run, padded, run_maxima, sum_over

_PART = 1024  # Tokens that one program makes noise for.
_INFINITY_BITS = 0x7F800000

_Gathered = tuple[Float32[Array, " runs"], Int32[Array, ""]]
"""The maxima of the runs not yet gathered, and the number of chunks that the gathered ones fill."""


class _Params(NamedTuple):
    """A row's `DrawParams` in a kernel. They come as one array, which takes XLA one launch."""

    sampled: Bool[Array, ""]
    top_k: Int32[Array, ""]
    top_p_bits: Int32[Array, ""]
    seed: tuple[UInt32[Array, ""], UInt32[Array, ""]]
    position: Int32[Array, ""]

    @staticmethod
    def pack(params: DrawParams) -> Int32[Array, "rows 6"]:
        sampled = params.sampled.astype(jnp.int32)
        fields = sampled, params.top_k, params.top_p, *params.seed.T, params.position
        return jnp.stack([lax.bitcast_convert_type(x, jnp.int32) for x in fields], axis=1)

    @staticmethod
    def load(packed: Ref, row: Array) -> "_Params":
        sampled, top_k, top_p, high, low, position = (packed[row, at] for at in range(6))
        seed = high.astype(jnp.uint32), low.astype(jnp.uint32)
        return _Params(sampled > 0, top_k, top_p, seed, position)


@jit("interpret")
def draw(
    logits: Float32[Array, "rows vocab"], params: DrawParams, *, interpret: bool
) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
    vocab = logits.shape[1]
    logits = padded(logits)
    packed = _Params.pack(params)
    limits = _threshold(logits, packed, vocab, interpret)
    best, tokens = _noisy_maxima(logits, packed, limits, vocab, interpret)
    thresholds = -lax.bitcast_convert_type(limits, jnp.float32)
    return thresholds, jax.vmap(partial(first_maximum, vocab=vocab))(best, tokens)


def _threshold(
    logits: Float32[Array, "rows padded"],
    packed: Int32[Array, "rows 6"],
    vocab: int,
    interpret: bool,
) -> Int32[Array, " rows"]:
    """Return, for each row, the greatest `_magnitude` of a logit that the filters keep.

    Runs of logits are copied to a scratch row, best first, until they hold all that a filter keeps.
    The threshold is then found among them by bisection, one bit at a time, as in the reference.
    """
    rows, width = logits.shape
    all_chunks = pl.cdiv(vocab, CHUNK)

    def threshold(logits: Ref, maxima: Ref, packed: Ref, limits: Ref, scratch: Ref) -> None:
        row = lax.axis_index("row")
        gathered = scratch.at[row]

        def gather_run(place: Array, maxima: Array) -> Array:
            best, run = best_run(maxima, width // RUN)
            values = load_strided(logits.at[row, pl.ds(run * RUN, RUN)])
            nothing = jnp.full_like(values, -jnp.inf)
            gathered[pl.ds(place * RUN, RUN)] = mosaic.select(best > -jnp.inf, values, nothing)
            return jnp.where(mosaic.strided_iota(len(maxima)) == run, -jnp.inf, maxima)

        def gather_more(so_far: _Gathered) -> _Gathered:
            """Double the number of chunks that have been gathered."""
            maxima, chunks = so_far
            more = jnp.minimum(jnp.maximum(2 * chunks, 1), all_chunks)
            runs = CHUNK // RUN
            return lax.fori_loop(chunks * runs, more * runs, gather_run, maxima), more

        def search(
            so_far: _Gathered, wanted: Array, weight: Callable[[Array], Array], needed: Array
        ) -> tuple[_Gathered, Array]:
            """If `wanted`, find the tightest limit that keeps logits of the `needed` weight."""

            def too_few(so_far: _Gathered) -> Array:
                maxima, chunks = so_far
                floor = maxima.max()
                found = sum_over(gathered, chunks, lambda x: jnp.where(x > floor, weight(x), 0.0))
                return wanted & (found < needed) & (floor > -jnp.inf) & (chunks < all_chunks)

            def try_clearing(bit: Array, limit: Array) -> Array:
                lower = limit - lax.shift_left(1, 30 - bit)
                found = sum_over(
                    gathered, so_far[1], lambda x: jnp.where(_magnitude(x) <= lower, weight(x), 0.0)
                )
                return jnp.where(found >= needed, lower, limit)

            so_far = lax.while_loop(too_few, gather_more, so_far)
            limit = lax.fori_loop(0, jnp.where(wanted, 31, 0), try_clearing, jnp.int32(2**31 - 1))
            return so_far, jnp.minimum(limit, _INFINITY_BITS)

        sampled, top_k, top_p_bits, _, _ = _Params.load(packed, row)
        bits = jnp.where(mosaic.strided_iota(RUN) == 0, top_p_bits, 0)  # Mosaic casts no scalars.
        top_p = lax.bitcast_convert_type(bits, jnp.float32).max()
        has_top_k = sampled & (top_k > 0)
        has_top_p = sampled & (top_p < 1)
        so_far: _Gathered = load_strided(maxima.at[row]), jnp.int32(0)
        so_far, top_k_limit = search(so_far, has_top_k, jnp.ones_like, top_k.astype(jnp.float32))

        # Top-p is a fraction of the mass that top-k kept, or without top-k of the whole row's.
        def kept_mass(x: Array) -> Array:
            return jnp.where(_magnitude(x) <= top_k_limit, _mass(x), 0.0)

        mass = sum_over(gathered, so_far[1], kept_mass)
        mass += sum_over(logits.at[row], jnp.where(has_top_p & (top_k <= 0), all_chunks, 0), _mass)
        _, top_p_limit = search(so_far, has_top_p, _mass, top_p * mass)
        limits[row] = jnp.minimum(top_k_limit, top_p_limit)

    outputs = mosaic.integers(rows), mosaic.floats(rows, width)
    kernel = mosaic.launch(threshold, outputs, {"row": rows}, interpret=interpret)
    limits, _scratch = kernel(logits, run_maxima(logits), packed)
    return limits


def _magnitude(x: Float32[Array, " n"]) -> Int32[Array, " n"]:
    """Return the bits of `abs(x)`, an integer that grows as a logit falls below zero."""
    return lax.bitcast_convert_type(jnp.abs(x), jnp.int32)


def _mass(x: Float32[Array, " n"]) -> Float32[Array, " n"]:
    return no_fma(jnp.exp(x))


def _noisy_maxima(
    logits: Float32[Array, "rows padded"],
    packed: Int32[Array, "rows 6"],
    limits: Int32[Array, " rows"],
    vocab: int,
    interpret: bool,
) -> tuple[Float32[Array, "rows parts"], Int32[Array, "rows parts"]]:
    """Return the largest noisy logit in each part of a row, and the first token that has it."""
    grid = {"row": len(logits), "part": pl.cdiv(vocab, _PART)}

    def draw(logits: Ref, packed: Ref, limits: Ref, maxima: Ref, winners: Ref) -> None:
        row, part = map(lax.axis_index, grid)
        params = _Params.load(packed, row)
        tokens = part * _PART + mosaic.strided_iota(_PART)
        values = load_strided(logits.at[row, pl.ds(part * _PART, _PART)])
        kept = jnp.where(_magnitude(values) <= limits[row], values, -jnp.inf)

        def with_noise() -> Array:
            return kept + gumbel(params.seed, params.position, vocab, tokens)

        wanted = params.sampled & (kept.max() > -jnp.inf)
        noisy = lax.cond(wanted, with_noise, lambda: kept)
        best = noisy.max()
        maxima[row, part] = best
        winners[row, part] = jnp.where(noisy == best, tokens, vocab - 1).min()

    outputs = mosaic.floats(*grid.values()), mosaic.integers(*grid.values())
    kernel = mosaic.launch(draw, outputs, grid, interpret=interpret)
    return kernel(logits, packed, limits)


def gumbel(
    seed: tuple[UInt32[Array, ""], UInt32[Array, ""]],
    position: Int32[Array, ""],
    vocab: int,
    tokens: Int32[Array, " n"],
) -> Float32[Array, " n"]:
    """Compute `noise.gumbel` without JAX's threefry and `log1p`, which Mosaic cannot lower."""
    key = threefry(seed, position.astype(jnp.uint32))
    coarse, fine = (
        jnp.bitwise_xor(*threefry(key, counters.astype(jnp.uint32)))
        for counters in (tokens, vocab + tokens)
    )
    return gumbel_of_bits(coarse, fine, _log1p)


def _log1p(x: Float32[Array, " n"]) -> Float32[Array, " n"]:
    """Take the logarithm of `1 + x` as rounded, and correct it by how much of `x` that kept."""
    nearest = no_fma(1 + x)
    return jnp.where(nearest == 1, x, jnp.log(nearest) * (x / (nearest - 1)))
