"""Coupled sampling: the token at position t is `argmax(processed logits + Gumbel(seed, t))`.

The drafter and the target draw with the same noise, and a draft is accepted only if it equals the
target's own draw. So the output has the target's distribution whatever is drafted
(arXiv 2408.07978). Users store seeds: the noise must never change.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.limits import MAX_DRAFTS
from mtp_jax.engine.logprobs import Scores, likeliest, score
from mtp_jax.engine.noise import gumbel
from mtp_jax.engine.rules import Sampler, When, only_if, penalised, tempered, truncated
from mtp_jax.ops.dense import total

_CANDIDATES = 64


def sample(
    samplers: Sampler,
    logits: Float32[Array, "rows vocab"],
    slots: Int32[Array, " rows"],
    positions: Int32[Array, " rows"],
    drafts: Int32[Array, "rows k"],
    drafts_before: Int32[Array, " rows"],
    live: Bool[Array, " rows"],
    *,
    together: bool,
    report: bool = True,
) -> Scores:
    """Draw the token at `positions` for each live row; with `report`, score it where asked.

    The first `drafts_before` of a row's drafts precede its position, and count as emitted. A CPU
    takes the rows in turn and a GPU takes them `together`; the arithmetic is the same.
    """
    rows, vocab = logits.shape
    drafts = jnp.pad(drafts, ((0, 0), (0, MAX_DRAFTS - drafts.shape[1])))

    def draw(row: Array) -> Scores:
        def when(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
            if not together:
                return only_if(wanted, compute, otherwise)
            # Under vmap a plain `cond` would always compute; this skips what no row wants.
            anyone = lax.pmax((wanted & live[row]).astype(jnp.int32), "rows") > 0
            computed = only_if(anyone, compute, otherwise)
            return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), computed, otherwise)

        sampler, raw = jax.tree.map(lambda x: x[slots[row]], samplers), logits[row]
        counts = sampler.counts.at[drafts[row]].add(jnp.arange(MAX_DRAFTS) < drafts_before[row])
        greedy = penalised(raw, sampler, counts, positions[row])
        sound = jnp.isfinite(raw).all() & jnp.isfinite(greedy.max())

        def drawn() -> tuple[Array, Array]:
            return _draw(tempered(greedy, sampler), sampler, positions[row], when)

        def processed() -> Array:
            scaled = tempered(greedy, sampler)
            return jnp.where(sampled, jnp.where(scaled < least, -jnp.inf, scaled), greedy)

        sampled, first = sampler.temperature > 0, _first_maximum(greedy, jnp.arange(vocab), vocab)
        least, token = when(sampled, drawn, (jnp.float32(0), first))
        scores = Scores.blank((), vocab)
        if report:
            scores = when(
                sampler.wants_logprobs,
                lambda: score(jnp.where(sampler.processed_logprobs, processed(), raw), token),
                scores,
            )
        return scores.replace(token=token, sound=sound)

    if together:
        return jax.vmap(draw, axis_name="rows")(jnp.arange(rows))
    (order,) = jnp.nonzero(live, size=rows)
    return lax.fori_loop(
        0,
        live.sum(),
        lambda index, results: results.with_row(order[index], draw(order[index])),
        Scores.blank((rows,), vocab),
    )


def _draw(
    logits: Float32[Array, " vocab"], sampler: Sampler, position: Array, when: When
) -> tuple[Float32[Array, ""], Int32[Array, ""]]:
    """The least of the tempered `logits` that top-k and top-p keep, and the token that is drawn.

    As a rule they keep so few that only the likeliest need be looked at, or given their noise.
    """
    vocab = len(logits)
    best, tokens = likeliest(logits, min(_CANDIDATES, vocab))
    kth = best[jnp.clip(sampler.top_k, 1, len(best)) - 1]
    cut = (sampler.top_k > 0) & (sampler.top_k <= len(best))
    best = jnp.where(cut & (best < kth), -jnp.inf, best)
    mass, closed = jnp.exp(best), best[-1] == -jnp.inf
    whole = when(~closed & (sampler.top_p < 1), lambda: total(jnp.exp(logits)), total(mass))
    above = total(jnp.where(best > best[:, None], mass, 0))[:, 0]
    kept = (best == best[0]) | (above < sampler.top_p * whole) | (sampler.top_p == 1)
    best = jnp.where(kept, best, -jnp.inf)
    token = _first_maximum(best + gumbel(sampler.seed, position, vocab, tokens), tokens, vocab)

    def among_all() -> tuple[Array, Array]:
        kept = truncated(logits, sampler, when)
        noisy = kept + gumbel(sampler.seed, position, vocab)
        return _least(kept), _first_maximum(noisy, jnp.arange(vocab), vocab)

    settled = closed | ((sampler.top_k <= 0) & (best[-1] == -jnp.inf))
    return when(~settled, among_all, (_least(best), token))


def _least(x: Float32[Array, " n"]) -> Float32[Array, ""]:
    return jnp.where(x == -jnp.inf, 0, x).min()


def _first_maximum(
    x: Float32[Array, " n"], tokens: Int32[Array, " n"], vocab: int
) -> Int32[Array, ""]:
    """`argmax`, as two plain reductions, which XLA vectorises. In range even if `x` is NaN."""
    return jnp.where(x == x.max(), tokens, vocab - 1).min(initial=vocab - 1)
