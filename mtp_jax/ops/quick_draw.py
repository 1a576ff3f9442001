"""Draws from a whole vocabulary on a CPU. It finds the token that `draw` defines, with less work.

Few tokens need their exact noise, because a cheap bound rules out the rest. Top-p needs no
threshold, because it is enough to test whether it keeps the token that won.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.draw import (
    DrawParams,
    draw_row,
    first_maximum,
    nucleus_test,
    only_if,
    smallest_kept,
    truncated,
    with_top_k,
)
from mtp_jax.ops.noise import gumbel, gumbel_bound

_RUN = 128


def quick_draw(
    logits: Float32[Array, " vocab"], params: DrawParams, needs_threshold: Bool[Array, ""] | None
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """Return what `draw_row` does. Unless it is needed, the threshold may be minus infinity."""

    def threshold() -> Array:
        return smallest_kept(truncated(logits, params.top_k, params.top_p))

    def from_whole_vocabulary() -> tuple[Array, Array]:
        lowest = jnp.float32(-jnp.inf)
        found = lowest if needs_threshold is None else only_if(needs_threshold, threshold, lowest)
        return found, _token(logits, params)

    return draw_row(logits, params, otherwise=from_whole_vocabulary)


def _token(logits: Float32[Array, " vocab"], params: DrawParams) -> Int32[Array, ""]:
    logits = with_top_k(logits, params.top_k)

    def attempt(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """If top-p drops the winner, it also drops every token that is no more likely."""
        token = _noisiest(logits, last[1], params)
        floor = logits[token]
        is_dropped = lax.cond(
            params.top_p < 1,
            lambda: nucleus_test(logits, params.top_p)(logits > floor) & (floor > last[1]),
            lambda: False,
        )
        return token, floor, is_dropped

    first = jnp.int32(0), jnp.float32(-jnp.inf), jnp.bool_(True)
    return lax.while_loop(lambda last: last[2], attempt, first)[0]


def _noisiest(
    logits: Float32[Array, " vocab"], floor: Float32[Array, ""], params: DrawParams
) -> Int32[Array, ""]:
    """The first token with the largest sum of logit and noise, of those above `floor`.

    Runs of tokens are tried in the order of their bounds. On average that takes fewer than two.
    """
    vocab = len(logits)
    bounds = logits + gumbel_bound(params.seed, params.position, vocab)
    bounds = jnp.where(logits > floor, bounds, -jnp.inf)
    bounds = jnp.pad(bounds, (0, -vocab % _RUN), constant_values=-jnp.inf).reshape(-1, _RUN).max(1)

    def try_a_run(so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bounds, _, token = so_far
        run = first_maximum(bounds, jnp.arange(len(bounds)), len(bounds))
        tokens = jnp.append(jnp.minimum(run * _RUN + jnp.arange(_RUN), vocab - 1), token)
        own = logits[tokens]
        noisy = jnp.where(own > floor, own, -jnp.inf)
        noisy += gumbel(params.seed, params.position, vocab, tokens)
        return bounds.at[run].set(-jnp.inf), noisy.max(), first_maximum(noisy, tokens, vocab)

    def could_win(so_far: tuple[Array, Array, Array]) -> Array:
        highest = so_far[0].max()
        return (highest >= so_far[1]) & (highest > -jnp.inf)

    return lax.while_loop(could_win, try_a_run, (bounds, jnp.float32(-jnp.inf), jnp.int32(0)))[2]
