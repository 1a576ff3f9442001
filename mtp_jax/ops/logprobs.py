"""The reference for log-probabilities: of a given token, and of the most likely tokens."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.dense import no_fma, tree_sum

MAX_LOGPROBS = 20
_RUN = 128


class Scores(struct.PyTreeNode):
    """A token with its log-probability and rank, and the most likely tokens at its position."""

    token: Int32[Array, "*rows"]
    finite: Bool[Array, "*rows"]  # Whether the logits were finite. If not, the rest is invalid.
    logprob: Float32[Array, "*rows"]
    rank: Int32[Array, "*rows"]
    top_tokens: Int32[Array, "*rows top"]
    top_logprobs: Float32[Array, "*rows top"]

    @staticmethod
    def blank(rows: tuple[int, ...], vocab: int) -> "Scores":
        """Return placeholders, for rows that are not scored."""
        top = (*rows, min(MAX_LOGPROBS, vocab))
        integers = jnp.zeros(rows, jnp.int32)
        return Scores(
            token=integers,
            finite=jnp.ones(rows, bool),
            logprob=jnp.zeros(rows),
            rank=integers,
            top_tokens=jnp.zeros(top, jnp.int32),
            top_logprobs=jnp.zeros(top),
        )

    def with_row(self, row: Array, scores: "Scores") -> "Scores":
        return jax.tree.map(lambda rows, one: rows.at[row].set(one), self, scores)


def score(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    wanted: Bool[Array, " rows"],
) -> Scores:
    """Score each row's token. A backend may return anything for a row that is not `wanted`."""
    return lax.map(lambda row: score_row(*row), (logits, tokens))


def score_batched(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    wanted: Bool[Array, " rows"],
) -> Scores:
    """Do the same arithmetic as `score` on all rows at once, which suits a GPU."""
    blank = Scores.blank((len(tokens),), logits.shape[1])
    return lax.cond(wanted.any(), lambda: jax.vmap(score_row)(logits, tokens), lambda: blank)


def score_row(logits: Float32[Array, " vocab"], token: Int32[Array, ""]) -> Scores:
    shifted = no_fma(logits) - logits.max()
    logprobs = shifted - jnp.log(tree_sum(jnp.exp(shifted)))
    top_logprobs, top_tokens = top_k(logprobs, min(MAX_LOGPROBS, len(logits)))
    rank = 1 + (logprobs > logprobs[token]).sum()
    finite = jnp.isfinite(logits).all()
    return Scores(token, finite, logprobs[token], rank, top_tokens, top_logprobs)


def top_k(
    x: Float32[Array, " vocab"], count: int
) -> tuple[Float32[Array, " count"], Int32[Array, " count"]]:
    """Return what `lax.top_k` does, but without sorting the whole vocabulary on a GPU.

    `x` is cut into runs of 128. The largest values lie in the runs with the largest maxima, so only
    those runs are searched.
    """
    if len(x) <= count * _RUN:  # Every run would be searched.
        values, tokens = lax.top_k(x, count)
        return values, tokens
    runs = jnp.pad(x, (0, -len(x) % _RUN), constant_values=-jnp.inf).reshape(-1, _RUN)
    _, best_runs = lax.top_k(runs.max(1), count)
    searched = jnp.sort(best_runs)  # In order of token id, which is how ties are broken.
    values, places = lax.top_k(runs[searched].ravel(), count)
    return values, searched[places // _RUN] * _RUN + places % _RUN
