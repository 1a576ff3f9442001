"""Coupled sampling: the token at position t is `argmax(processed logits + Gumbel(seed, t))`.

The drafter and the target draw with the same noise, and a draft is accepted only if it equals the
target's own draw. So the output has the target's distribution whatever is drafted
(arXiv 2408.07978). Users store seeds: the noise must never change.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.ops.draw import DrawParams, draw_row, greedy_row, only_if
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.logprobs import Scores, score_row
from mtp_jax.sampling.logits import Sampler, apply_penalties, apply_temperature


class _Row(struct.PyTreeNode):
    """One position of one request, or several stacked."""

    logits: Float32[Array, "*rows vocab"]
    slot: Int32[Array, "*rows"]
    position: Int32[Array, "*rows"]
    drafts: Int32[Array, "*rows k"]
    drafts_before: Int32[Array, "*rows"]
    live: Bool[Array, "*rows"]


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
    """Draw the token at `positions` for each live row; with `report`, score it where asked.

    The first `drafts_before` of a row's drafts precede its position, and count as emitted.
    """
    rows = _Row(logits, slots, positions, drafts, drafts_before, live)
    if kernels.gpu or kernels.pallas:
        return _together(samplers, rows, kernels, report)
    return _in_turn(samplers, rows, report)


def _together(samplers: Sampler, rows: _Row, kernels: Kernels, report: bool) -> Scores:
    """For a GPU. Nothing here branches: `draw` and `score` skip what a row does not want."""
    vocab = rows.logits.shape[1]

    def prepare(row: _Row, sampler: Sampler) -> tuple[Array, DrawParams, Array]:
        counts = sampler.counts
        for index, draft in enumerate(row.drafts):
            counts += (jnp.arange(vocab) == draft) & (index < row.drafts_before)
        logits, params, finite = _penalise(row, sampler, counts)
        return jnp.where(params.sampled, apply_temperature(logits, sampler), logits), params, finite

    sampler = jax.tree.map(lambda x: x[rows.slot], samplers)
    logits, params, finite = jax.vmap(prepare)(rows, sampler)
    least, tokens = kernels.draw(logits, params)
    scores = Scores.blank((len(tokens),), vocab)
    if report:
        processed = jnp.where(logits < least[:, None], -jnp.inf, logits)
        reported = jnp.where(sampler.processed_logprobs[:, None], processed, rows.logits)
        scores = kernels.score(reported, tokens, sampler.wants_logprobs & rows.live)
    return scores.replace(token=tokens, finite=finite)


def _in_turn(samplers: Sampler, rows: _Row, report: bool) -> Scores:
    """For a CPU. A row stays in the cache, and one that is padding costs nothing."""
    count, vocab = rows.logits.shape
    spare = MAX_DRAFTS - rows.drafts.shape[1]
    rows = rows.replace(drafts=jnp.pad(rows.drafts, ((0, 0), (0, spare))))

    def one_row(index: Array) -> Scores:
        row = jax.tree.map(lambda x: x[index], rows)
        sampler = jax.tree.map(lambda x: x[row.slot], samplers)
        counts = sampler.counts.at[row.drafts].add(jnp.arange(MAX_DRAFTS) < row.drafts_before)
        logits, params, finite = _penalise(row, sampler, counts)
        least, token = only_if(
            params.sampled,
            lambda: draw_row(apply_temperature(logits, sampler), params),
            greedy_row(logits),
        )

        def scored() -> Scores:
            scaled = jnp.where(params.sampled, apply_temperature(logits, sampler), logits)
            processed = jnp.where(scaled < least, -jnp.inf, scaled)
            return score_row(jnp.where(sampler.processed_logprobs, processed, row.logits), token)

        scores = Scores.blank((), vocab)
        if report:
            scores = only_if(sampler.wants_logprobs, scored, scores)
        return scores.replace(token=token, finite=finite)

    (order,) = jnp.nonzero(rows.live, size=count)
    return lax.fori_loop(
        0,
        rows.live.sum(),
        lambda index, results: results.with_row(order[index], one_row(order[index])),
        Scores.blank((count,), vocab),
    )


def _penalise(
    row: _Row, sampler: Sampler, counts: Int32[Array, " vocab"]
) -> tuple[Float32[Array, " vocab"], DrawParams, Bool[Array, ""]]:
    """The logits after bias and penalties, how to draw from them, and whether that is possible."""
    logits = apply_penalties(row.logits, sampler, counts, row.position)
    finite = jnp.isfinite(row.logits).all() & jnp.isfinite(logits.max())
    sampled = row.live & (sampler.temperature > 0)
    params = DrawParams(sampled, sampler.top_k, sampler.top_p, sampler.seed, row.position)
    return logits, params, finite
