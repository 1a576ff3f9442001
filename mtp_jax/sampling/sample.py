"""Coupled sampling: the token at position t is `argmax(processed logits + Gumbel(seed, t))`.

The drafter and the target model draw with the same noise, and a draft is accepted only if it equals
the target model's own draw. So the output has the target model's distribution whatever is drafted
(arXiv 2408.07978). Users store seeds, so the noise must never change.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.ops.draw import DrawParams, greedy_row, only_if
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.logprobs import Scores, score_row
from mtp_jax.ops.quick_draw import quick_draw
from mtp_jax.sampling.logits import Sampler, apply_penalties, apply_temperature
from mtp_jax.sampling.masks import unpacked

_RUN = 128  # XLA finds the maxima of runs this short in the launch that computes the logits.


class _Row(struct.PyTreeNode):
    """The inputs for one position of one sequence, or for several such rows stacked."""

    logits: Float32[Array, "*rows vocab"]
    slot: Int32[Array, "*rows"]
    position: Int32[Array, "*rows"]
    drafts: Int32[Array, "*rows k"]
    drafts_before: Int32[Array, "*rows"]
    live: Bool[Array, "*rows"]
    banned: UInt32[Array, "*rows words"]


@jax.named_scope("sample")
def sample(
    samplers: Sampler,
    logits: Float32[Array, "rows vocab"],
    slots: Int32[Array, " rows"],
    positions: Int32[Array, " rows"],
    drafts: Int32[Array, "rows k"],
    drafts_before: Int32[Array, " rows"],
    live: Bool[Array, " rows"],
    *,
    kernels: Kernels,
    report: bool = True,
) -> Scores:
    """Draw a token for each row of `logits`, with the sampler in that row's slot.

    A row that is not `live` is padding. The first `drafts_before` of a row's drafts come before
    its position, so the penalties count them as generated, and their number selects the mask. With
    `report`, the result also holds the log-probabilities of the rows whose requests asked for them.
    """
    banned = samplers.banned[slots, drafts_before]
    rows = _Row(logits, slots, positions, drafts, drafts_before, live, banned)
    if kernels.gpu or kernels.pallas:
        return _sample_batched(samplers, rows, kernels, report)
    return _sample_row_by_row(samplers, rows, report)


def _sample_batched(samplers: Sampler, rows: _Row, kernels: Kernels, report: bool) -> Scores:
    """Sample all rows at once, for a GPU. The kernels skip the work that a row does not need."""
    vocab = rows.logits.shape[1]

    def prepare(
        row: _Row, sampler: Sampler
    ) -> tuple[Float32[Array, " vocab"], DrawParams, Bool[Array, ""]]:
        counts = sampler.counts
        for index, draft in enumerate(row.drafts):
            counts += (jnp.arange(vocab) == draft) & (index < row.drafts_before)
        logits, params = _penalise(row, sampler, counts)
        # One reduction finds the largest logit and any that is not finite. Only drafts mask some.
        flagged = jnp.where(jnp.isfinite(row.logits), logits, jnp.inf) if report else logits
        largest = lax.optimization_barrier(flagged.reshape(-1, math.gcd(vocab, _RUN)).max(1)).max()
        scaled = apply_temperature(logits, sampler, largest)
        return jnp.where(params.sampled, scaled, logits), params, jnp.isfinite(largest)

    sampler = jax.tree.map(lambda x: x[rows.slot], samplers)
    logits, params, finite = jax.vmap(prepare)(rows, sampler)
    threshold, tokens = kernels.draw(logits, params)
    scores = Scores.blank((len(tokens),), vocab)
    if report:
        processed = jnp.where(logits < threshold[:, None], -jnp.inf, logits)
        reported = jnp.where(sampler.processed_logprobs[:, None], processed, rows.logits)
        scores = kernels.score(reported, tokens, sampler.wants_logprobs & rows.live)
    return scores.replace(token=tokens, finite=finite)


def _sample_row_by_row(samplers: Sampler, rows: _Row, report: bool) -> Scores:
    """Sample one row at a time, for a CPU. The row stays in cache, and padding costs nothing."""
    count, vocab = rows.logits.shape
    most = max(MAX_DRAFTS, rows.drafts.shape[1])
    padding = most - rows.drafts.shape[1]
    rows = rows.replace(drafts=jnp.pad(rows.drafts, ((0, 0), (0, padding))))

    def one_row(index: Int32[Array, ""]) -> Scores:
        row = jax.tree.map(lambda x: x[index], rows)
        sampler = jax.tree.map(lambda x: x[row.slot], samplers)
        counts = sampler.counts.at[row.drafts].add(jnp.arange(most) < row.drafts_before)
        logits, params = _penalise(row, sampler, counts)
        largest = logits.max()
        finite = jnp.isfinite(row.logits).all() & jnp.isfinite(largest)
        tempered = partial(apply_temperature, logits, sampler, largest)
        needs_threshold = sampler.wants_logprobs & sampler.processed_logprobs if report else None
        threshold, token = only_if(
            params.sampled,
            lambda: quick_draw(tempered(), params, needs_threshold),
            greedy_row(logits),
        )

        def scored() -> Scores:
            scaled = jnp.where(params.sampled, tempered(), logits)
            processed = jnp.where(scaled < threshold, -jnp.inf, scaled)
            return score_row(jnp.where(sampler.processed_logprobs, processed, row.logits), token)

        scores = Scores.blank((), vocab)
        if report:
            scores = only_if(sampler.wants_logprobs, scored, scores)
        return scores.replace(token=token, finite=finite)

    (live_rows,) = jnp.nonzero(rows.live, size=count)

    def add_row(index: Int32[Array, ""], results: Scores) -> Scores:
        return results.with_row(live_rows[index], one_row(live_rows[index]))

    return lax.fori_loop(0, rows.live.sum(), add_row, Scores.blank((count,), vocab))


def _penalise(
    row: _Row, sampler: Sampler, counts: Int32[Array, " vocab"]
) -> tuple[Float32[Array, " vocab"], DrawParams]:
    """Return the penalised logits, and the parameters of the draw."""
    logits = apply_penalties(row.logits, sampler, counts, row.position)
    logits = jnp.where(unpacked(row.banned, len(logits)), -jnp.inf, logits)
    sampled = row.live & (sampler.temperature > 0)
    params = DrawParams(sampled, sampler.top_k, sampler.top_p, sampler.seed, row.position)
    return logits, params
