"""Coupled sampling: the token at position t is `argmax(processed logits + Gumbel(seed, t))`.

The drafter and the target draw with the same noise, and a draft is accepted only if it equals the
target's own draw. So the output has the target's distribution whatever is drafted
(arXiv 2408.07978). Users store seeds: the noise, and the order of the rules, must never change.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.engine.limits import MAX_DRAFTS
from mtp_jax.engine.logprobs import Scores, likeliest, score
from mtp_jax.engine.noise import gumbel
from mtp_jax.engine.params import SamplingParams
from mtp_jax.ops.dense import rounded, total

GREEDY_BELOW = 1e-5
_CANDIDATES = 64
_When = Callable[[Array, Callable[[], Any], Any], Any]


class Sampler(struct.PyTreeNode):
    """A request's sampling parameters and token counts; or those of every slot."""

    seed: UInt32[Array, "*S 2"]
    temperature: Float32[Array, "*S"]
    top_k: Int32[Array, "*S"]
    top_p: Float32[Array, "*S"]
    min_p: Float32[Array, "*S"]
    presence_penalty: Float32[Array, "*S"]
    frequency_penalty: Float32[Array, "*S"]
    repetition_penalty: Float32[Array, "*S"]
    may_end_at: Int32[Array, "*S"]  # The first position at which `ends` are allowed.
    wants_logprobs: Bool[Array, "*S"]
    processed_logprobs: Bool[Array, "*S"]
    bias: Float32[Array, "*S vocab"]
    ends: Bool[Array, "*S vocab"]
    in_prompt: Bool[Array, "*S vocab"]
    counts: Int32[Array, "*S vocab"]  # Of the tokens emitted.

    @staticmethod
    def of(
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        ends: Collection[int],
        vocab: int,
        processed_logprobs: bool,
    ) -> "Sampler":
        """One request's sampler, in host memory."""

        def spread(tokens: Collection[int], values: object, dtype: type) -> np.ndarray:
            dense: np.ndarray = np.zeros(vocab, dtype)
            dense[list(tokens)] = values
            return dense

        bias = params.logit_bias or {}
        fields: dict[str, Any] = {
            "seed": np.array(divmod(seed % 2**64, 2**32), np.uint32),
            "temperature": np.float32(params.temperature * (params.temperature >= GREEDY_BELOW)),
            "top_k": np.int32(params.top_k if params.top_k < vocab else 0),
            "top_p": np.float32(params.top_p),
            "min_p": np.float32(params.min_p),
            "presence_penalty": np.float32(params.presence_penalty),
            "frequency_penalty": np.float32(params.frequency_penalty),
            "repetition_penalty": np.float32(params.repetition_penalty),
            "may_end_at": np.int32(min(len(prompt) + int(params.min_tokens), 2**31 - 1)),
            "wants_logprobs": np.bool_(params.logprobs is not None),
            "processed_logprobs": np.bool_(processed_logprobs),
            "bias": spread(bias, list(bias.values()), np.float32),
            "ends": spread(ends, True, bool),
            "in_prompt": spread(prompt, True, bool),
            "counts": np.zeros(vocab, np.int32),
        }
        return Sampler(**fields)

    @staticmethod
    def empty(slots: int, vocab: int) -> "Sampler":
        one = Sampler.of(SamplingParams(), 0, [], [], vocab, False)
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), one)

    def counting(
        self, slots: Int32[Array, " B"], tokens: Int32[Array, "B W"], emitted: Bool[Array, "B W"]
    ) -> "Sampler":
        return self.replace(counts=self.counts.at[slots[:, None], tokens].add(emitted))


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
                return _when(wanted, compute, otherwise)
            # Under vmap a plain `cond` would always compute; this skips what no row wants.
            anyone = lax.pmax((wanted & live[row]).astype(jnp.int32), "rows") > 0
            computed = _when(anyone, compute, otherwise)
            return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), computed, otherwise)

        sampler, raw = jax.tree.map(lambda x: x[slots[row]], samplers), logits[row]
        counts = sampler.counts.at[drafts[row]].add(jnp.arange(MAX_DRAFTS) < drafts_before[row])
        greedy = penalised(raw, sampler, counts, positions[row])
        sound = jnp.isfinite(raw).all() & jnp.isfinite(greedy.max())

        def drawn() -> tuple[Array, Array]:
            return _draw(_tempered(greedy, sampler), sampler, positions[row], when)

        def processed() -> Array:
            tempered = _tempered(greedy, sampler)
            return jnp.where(sampled, jnp.where(tempered < least, -jnp.inf, tempered), greedy)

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
    logits: Float32[Array, " vocab"], sampler: Sampler, position: Array, when: _When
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
        kept = _truncated(logits, sampler, when)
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


def _when(wanted: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    return lax.cond(wanted, compute, lambda: otherwise)


def penalised(
    logits: Float32[Array, " vocab"],
    sampler: Sampler,
    counts: Int32[Array, " vocab"],
    position: Array,
) -> Float32[Array, " vocab"]:
    logits += sampler.bias
    repeated = jnp.where(
        logits > 0, logits / sampler.repetition_penalty, logits * sampler.repetition_penalty
    )
    logits = jnp.where(sampler.in_prompt | (counts > 0), rounded(repeated), logits)
    logits -= jnp.where(
        counts > 0, rounded(sampler.frequency_penalty * counts) + sampler.presence_penalty, 0
    )
    return jnp.where(sampler.ends & (position < sampler.may_end_at), -jnp.inf, logits)


def filtered(logits: Float32[Array, " vocab"], sampler: Sampler) -> Float32[Array, " vocab"]:
    """The logits after temperature, min-p, top-k and top-p."""
    return _truncated(_tempered(logits, sampler), sampler, _when)


def _tempered(logits: Float32[Array, " vocab"], sampler: Sampler) -> Float32[Array, " vocab"]:
    logits = (logits - logits.max()) / sampler.temperature
    return jnp.where(logits >= jnp.log(sampler.min_p), logits, -jnp.inf)


def _truncated(
    logits: Float32[Array, " vocab"], sampler: Sampler, when: _When
) -> Float32[Array, " vocab"]:
    def top_k(x: Array) -> Array:
        return _keep_top(x, lambda kept: kept.sum() >= sampler.top_k)

    def top_p(x: Array) -> Array:
        mass = jnp.exp(x)
        needed = sampler.top_p * total(mass)[0]
        return _keep_top(
            x, lambda kept: kept.any() & (total(jnp.where(kept, mass, 0))[0] >= needed)
        )

    logits = when(sampler.top_k > 0, lambda: top_k(logits), logits)
    return when(sampler.top_p < 1, lambda: top_p(logits), logits)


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
