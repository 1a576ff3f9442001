"""The reference for sampling: top-k, top-p, and then the argmax of the logits plus Gumbel noise.

Each filter is a threshold on the logits, so tokens that tie with the last one kept are kept too.
"""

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
"""The most likely tokens that are tried first, before the whole vocabulary is searched."""

When = Callable[[Array, Callable[[], Any], Any], Any]
"""A conditional with the signature of `only_if`. `draw_batched` needs its own under `vmap`."""


class DrawParams(struct.PyTreeNode):
    """The sampling parameters that the draw needs, for one row or for each row."""

    sampled: Bool[Array, "*rows"]  # False for a greedy row, whose other fields are ignored.
    top_k: Int32[Array, "*rows"]  # 0 or less keeps every token.
    top_p: Float32[Array, "*rows"]
    seed: UInt32[Array, "*rows 2"]
    position: Int32[Array, "*rows"]


def only_if(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Return `compute()` if it is `wanted`, and `otherwise` without running it if not."""
    return lax.cond(wanted, compute, lambda: otherwise)


def draw(
    logits: Float32[Array, "rows vocab"], params: DrawParams
) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
    """Return for each row a threshold below which the filters drop a logit, and the token drawn.

    The logits of a sampled row must be divided by the temperature, and have a maximum of zero.
    """
    return lax.map(lambda row: _sampled_or_greedy(row[0], row[1], only_if), (logits, params))


def draw_batched(
    logits: Float32[Array, "rows vocab"], params: DrawParams
) -> tuple[Float32[Array, " rows"], Int32[Array, " rows"]]:
    """Do the same arithmetic as `draw` on all rows at once, which suits a GPU."""

    def one_row(logits: Array, params: DrawParams) -> tuple[Array, Array]:
        def when(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
            # Under vmap a plain `cond` runs both branches. This skips work that no row wants.
            any_row = lax.pmax((wanted & params.sampled).astype(jnp.int32), "rows") > 0
            computed = only_if(any_row, compute, otherwise)
            return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), computed, otherwise)

        return _sampled_or_greedy(logits, params, when)

    return jax.vmap(one_row, axis_name="rows")(logits, params)


def _sampled_or_greedy(
    logits: Float32[Array, " vocab"], params: DrawParams, when: When
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    return when(params.sampled, lambda: draw_row(logits, params, when), greedy_row(logits))


def greedy_row(logits: Float32[Array, " vocab"]) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """Return what `draw` does for a greedy row."""
    return jnp.float32(-jnp.inf), first_maximum(logits, jnp.arange(len(logits)), len(logits))


def draw_row(
    logits: Float32[Array, " vocab"],
    params: DrawParams,
    when: When = only_if,
    otherwise: Callable[[], tuple[Array, Array]] | None = None,
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """Return what `draw` does for a sampled row.

    The filters usually keep so few tokens that the candidates include them all. Then no other
    token needs to be examined, or given its noise. If not, the result comes from `otherwise`.
    """
    vocab = len(logits)
    best, tokens = logprobs.top_k(logits, min(_CANDIDATES, vocab))

    kth = best[jnp.clip(params.top_k, 1, len(best)) - 1]
    top_k_applies = (params.top_k > 0) & (params.top_k <= len(best))
    best = jnp.where(top_k_applies & (best < kth), -jnp.inf, best)

    # Top-p is a fraction of the mass that top-k kept, which may extend beyond the candidates.
    mass = jnp.exp(best)
    has_all_mass = best[-1] == -jnp.inf
    needs_row_mass = ~has_all_mass & (params.top_p < 1)
    total_mass = when(needs_row_mass, lambda: tree_sum(jnp.exp(logits)), tree_sum(mass))
    mass_above = tree_sum(jnp.where(best > best[:, None], mass, 0))[:, 0]
    kept = (best == best[0]) | (mass_above < params.top_p * total_mass) | (params.top_p == 1)
    best = jnp.where(kept, best, -jnp.inf)

    noisy = best + gumbel(params.seed, params.position, vocab, tokens)
    token = first_maximum(noisy, tokens, vocab)

    def from_whole_vocabulary() -> tuple[Array, Array]:
        kept = truncated(logits, params.top_k, params.top_p, when)
        noisy = kept + gumbel(params.seed, params.position, vocab)
        return smallest_kept(kept), first_maximum(noisy, jnp.arange(vocab), vocab)

    candidates_suffice = has_all_mass | ((params.top_k <= 0) & (best[-1] == -jnp.inf))
    return when(
        ~candidates_suffice, otherwise or from_whole_vocabulary, (smallest_kept(best), token)
    )


def truncated(
    logits: Float32[Array, " vocab"],
    top_k: Int32[Array, ""],
    top_p: Float32[Array, ""],
    when: When = only_if,
) -> Float32[Array, " vocab"]:
    """Apply top-k and then top-p, setting the logits that they drop to -inf."""
    logits = with_top_k(logits, top_k, when)
    return when(top_p < 1, lambda: _keep_top(logits, nucleus_test(logits, top_p)), logits)


def with_top_k(
    logits: Float32[Array, " vocab"], top_k: Int32[Array, ""], when: When = only_if
) -> Float32[Array, " vocab"]:
    return when(top_k > 0, lambda: _keep_top(logits, lambda kept: kept.sum() >= top_k), logits)


def nucleus_test(
    logits: Float32[Array, " vocab"], top_p: Float32[Array, ""]
) -> Callable[[Bool[Array, " vocab"]], Array]:
    """Tells whether some tokens have enough mass for top-p. More tokens never have less."""
    mass = jnp.exp(logits)
    needed = top_p * tree_sum(mass)[0]
    return lambda kept: kept.any() & (tree_sum(jnp.where(kept, mass, 0))[0] >= needed)


def _keep_top(
    logits: Float32[Array, " vocab"], enough: Callable[[Bool[Array, " vocab"]], Array]
) -> Float32[Array, " vocab"]:
    """Keep the fewest top logits that are `enough`, and their ties. No logit may be above zero.

    The threshold is found by bisection, one bit at a time, without a sort. That works because the
    bits of non-negative floats, read as integers, are in the same order as the floats.
    """
    magnitude = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def try_clearing(bit: Array, limit: Array) -> Array:
        lower = limit - (1 << (30 - bit))
        return jnp.where(enough(magnitude <= lower), lower, limit)

    limit = lax.fori_loop(0, 31, try_clearing, jnp.int32(2**31 - 1))
    return jnp.where(magnitude <= limit, logits, -jnp.inf)


def smallest_kept(x: Float32[Array, " n"]) -> Float32[Array, ""]:
    return jnp.where(x == -jnp.inf, 0, x).min()


def first_maximum(
    x: Float32[Array, " n"], tokens: Int32[Array, " n"], vocab: int
) -> Int32[Array, ""]:
    """Return the smallest of the `tokens` at which `x` is largest. It is in range even for NaN.

    XLA vectorises these two plain reductions, which it does not do for `argmax`.
    """
    return jnp.where(x == x.max(), tokens, vocab - 1).min(initial=vocab - 1)
