"""Log-probabilities of a token, and of the likeliest ones beside it."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.dense import no_fma, tree_sum

MAX_LOGPROBS = 20
_RUN = 128


class Scores(struct.PyTreeNode):
    """A token, how likely it was, and the likeliest ones."""

    token: Int32[Array, "*rows"]
    finite: Bool[
        Array, "*rows"
    ]  # False if the logits were not finite; then the rest means nothing.
    logprob: Float32[Array, "*rows"]
    rank: Int32[Array, "*rows"]
    top_tokens: Int32[Array, "*rows top"]
    top_logprobs: Float32[Array, "*rows top"]

    @staticmethod
    def blank(rows: tuple[int, ...], vocab: int) -> "Scores":
        top = (*rows, min(MAX_LOGPROBS, vocab))
        integers = jnp.zeros(rows, jnp.int32)
        return Scores(
            integers,
            jnp.ones(rows, bool),
            jnp.zeros(rows),
            integers,
            jnp.zeros(top, jnp.int32),
            jnp.zeros(top),
        )

    def with_row(self, row: Array, scores: "Scores") -> "Scores":
        return jax.tree.map(lambda rows, one: rows.at[row].set(one), self, scores)


def score(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    wanted: Bool[Array, " rows"],
) -> Scores:
    """The scores of each row's token. Those of a row that is not `wanted` may be anything."""
    return lax.map(lambda row: score_row(*row), (logits, tokens))


def score_batched(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    wanted: Bool[Array, " rows"],
) -> Scores:
    """`score` with all rows at once, for a GPU. The arithmetic is the same."""
    blank = Scores.blank((len(tokens),), logits.shape[1])
    return lax.cond(wanted.any(), lambda: jax.vmap(score_row)(logits, tokens), lambda: blank)


def score_row(logits: Float32[Array, " vocab"], token: Int32[Array, ""]) -> Scores:
    shifted = no_fma(logits) - logits.max()
    logprobs = shifted - jnp.log(tree_sum(jnp.exp(shifted)))
    top_logprobs, top_tokens = top_k(logprobs, min(MAX_LOGPROBS, len(logits)))
    rank = 1 + (logprobs > logprobs[token]).sum()
    return Scores(
        token, jnp.isfinite(logits).all(), logprobs[token], rank, top_tokens, top_logprobs
    )


def top_k(
    x: Float32[Array, " vocab"], count: int
) -> tuple[Float32[Array, " count"], Int32[Array, " count"]]:
    """`lax.top_k`, which on a GPU would sort the vocabulary.

    The largest values lie in the runs with the largest maxima, so only those runs are searched.
    """
    runs = jnp.pad(x, (0, -len(x) % _RUN), constant_values=-jnp.inf).reshape(-1, _RUN)
    searched = jnp.sort(lax.top_k(runs.max(1), min(count, len(runs)))[1])
    values, places = lax.top_k(runs[searched].ravel(), count)
    return values, searched[places // _RUN] * _RUN + places % _RUN


likeliest = top_k
