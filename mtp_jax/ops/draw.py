"""Top-k, top-p and the Gumbel draw. Both filters are thresholds that keep ties."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.ops import logprobs
from mtp_jax.ops.dense import tree_sum
from mtp_jax.ops.noise import gumbel

_CANDIDATES = 64

When = Callable[[Array, Callable[[], Any], Any], Any]
"""Like `only_if`: it gives what is computed if that is wanted, and otherwise its last argument."""


class DrawParams(struct.PyTreeNode):
    """How the token of a row, or of each row, is drawn."""

    sampled: Bool[Array, "*rows"]  # Otherwise it is the first maximum, and the rest is not read.
    top_k: Int32[Array, "*rows"]  # 0 or less keeps every token.
    top_p: Float32[Array, "*rows"]
    seed: UInt32[Array, "*rows 2"]
    position: Int32[Array, "*rows"]


def only_if(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    return lax.cond(wanted, compute, lambda: otherwise)


def draw(
    logits: Float32[Array, "rows vocab"], params: DrawParams
) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
    """For each row, a threshold below which the filters drop a logit, and the token drawn.

    The logits of a sampled row have been divided by the temperature, and their maximum is zero.
    """
    return lax.map(lambda row: _draw_or_take_maximum(row[0], row[1], only_if), (logits, params))


def draw_batched(
    logits: Float32[Array, "rows vocab"], params: DrawParams
) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
    """`draw` with all rows at once, for a GPU. The arithmetic is the same."""

    def one_row(logits: Array, params: DrawParams) -> tuple[Array, Array]:
        def when(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
            # Under vmap a plain `cond` would always compute; this skips what no row wants.
            anyone = lax.pmax((wanted & params.sampled).astype(jnp.int32), "rows") > 0
            computed = only_if(anyone, compute, otherwise)
            return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), computed, otherwise)

        return _draw_or_take_maximum(logits, params, when)

    return jax.vmap(one_row, axis_name="rows")(logits, params)


def _draw_or_take_maximum(
    logits: Float32[Array, " vocab"], params: DrawParams, when: When
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    return when(params.sampled, lambda: draw_row(logits, params, when), greedy_row(logits))


def greedy_row(logits: Float32[Array, " vocab"]) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """What `draw` gives for a row that is not sampled."""
    return jnp.float32(-jnp.inf), first_maximum(logits, jnp.arange(len(logits)), len(logits))


def draw_row(
    logits: Float32[Array, " vocab"], params: DrawParams, when: When = only_if
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """What `draw` gives for a sampled row.

    As a rule the filters keep so few tokens that only the likeliest need be looked at, or given
    their noise.
    """
    vocab = len(logits)
    best, tokens = logprobs.top_k(logits, min(_CANDIDATES, vocab))
    kth = best[jnp.clip(params.top_k, 1, len(best)) - 1]
    cut = (params.top_k > 0) & (params.top_k <= len(best))
    best = jnp.where(cut & (best < kth), -jnp.inf, best)
    mass = jnp.exp(best)
    closed = best[-1] == -jnp.inf
    whole = when(~closed & (params.top_p < 1), lambda: tree_sum(jnp.exp(logits)), tree_sum(mass))
    above = tree_sum(jnp.where(best > best[:, None], mass, 0))[:, 0]
    kept = (best == best[0]) | (above < params.top_p * whole) | (params.top_p == 1)
    best = jnp.where(kept, best, -jnp.inf)
    token = first_maximum(best + gumbel(params.seed, params.position, vocab, tokens), tokens, vocab)

    def among_all() -> tuple[Array, Array]:
        kept = truncated(logits, params.top_k, params.top_p, when)
        noisy = kept + gumbel(params.seed, params.position, vocab)
        return _least(kept), first_maximum(noisy, jnp.arange(vocab), vocab)

    settled = closed | ((params.top_k <= 0) & (best[-1] == -jnp.inf))
    return when(~settled, among_all, (_least(best), token))


def truncated(
    logits: Float32[Array, " vocab"],
    top_k: Int32[Array, ""],
    top_p: Float32[Array, ""],
    when: When = only_if,
) -> Float32[Array, " vocab"]:
    """The logits after top-k and then top-p."""

    def by_count(x: Array) -> Array:
        return _keep_top(x, lambda kept: kept.sum() >= top_k)

    def by_mass(x: Array) -> Array:
        mass = jnp.exp(x)
        needed = top_p * tree_sum(mass)[0]
        return _keep_top(
            x, lambda kept: kept.any() & (tree_sum(jnp.where(kept, mass, 0))[0] >= needed)
        )

    logits = when(top_k > 0, lambda: by_count(logits), logits)
    return when(top_p < 1, lambda: by_mass(logits), logits)


def _keep_top(
    logits: Float32[Array, " vocab"], enough: Callable[[Bool[Array, " vocab"]], Array]
) -> Float32[Array, " vocab"]:
    """Keep the fewest top logits that are `enough`, and their ties. No logit is above zero.

    The threshold is found one bit at a time, without a sort: the bits of a float's magnitude order
    as the magnitudes do.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def settle(bit: Array, limit: Array) -> Array:
        lower = limit - (1 << (30 - bit))
        return jnp.where(enough(depth <= lower), lower, limit)

    return jnp.where(depth <= lax.fori_loop(0, 31, settle, jnp.int32(2**31 - 1)), logits, -jnp.inf)


def _least(x: Float32[Array, " n"]) -> Float32[Array, ""]:
    return jnp.where(x == -jnp.inf, 0, x).min()


def first_maximum(
    x: Float32[Array, " n"], tokens: Int32[Array, " n"], vocab: int
) -> Int32[Array, ""]:
    """`argmax`, as two plain reductions, which XLA vectorises. In range even if `x` is NaN."""
    return jnp.where(x == x.max(), tokens, vocab - 1).min(initial=vocab - 1)
