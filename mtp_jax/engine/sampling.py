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
from mtp_jax.engine.logprobs import Scores, score
from mtp_jax.engine.params import SamplingParams
from mtp_jax.ops.dense import rounded, total

GREEDY_BELOW = 1e-5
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

        def perturbed() -> tuple[Array, Array]:
            kept = filtered(greedy, sampler, when)
            return kept, kept + gumbel(sampler.seed, positions[row], vocab)

        processed, noisy = when(sampler.temperature > 0, perturbed, (greedy, greedy))
        token, scores = _first_maximum(noisy), Scores.blank((), vocab)
        if report:
            scores = when(
                sampler.wants_logprobs,
                lambda: score(jnp.where(sampler.processed_logprobs, processed, raw), token),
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


def gumbel(
    seed: UInt32[Array, " 2"], position: Int32[Array, ""], vocab: int
) -> Float32[Array, " vocab"]:
    """The noise for a position. `high` mode reaches the far tail of a large vocabulary."""
    with jax.threefry_partitionable(True):
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab,), jnp.float32, mode="high")


def _first_maximum(x: Float32[Array, " vocab"]) -> Int32[Array, ""]:
    """`argmax`, as two plain reductions, which XLA vectorises. In range even if `x` is NaN."""
    return jnp.where(x == x.max(), jnp.arange(len(x)), len(x) - 1).min()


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


def filtered(
    logits: Float32[Array, " vocab"], sampler: Sampler, when: _When = _when
) -> Float32[Array, " vocab"]:
    """The logits after temperature, min-p, top-k and top-p."""

    def top_k(x: Array) -> Array:
        return _keep_top(x, lambda kept: kept.sum() >= sampler.top_k)

    def top_p(x: Array) -> Array:
        mass = jnp.exp(x)
        needed = sampler.top_p * total(mass)[0]
        return _keep_top(
            x, lambda kept: kept.any() & (total(jnp.where(kept, mass, 0))[0] >= needed)
        )

    logits = (logits - logits.max()) / sampler.temperature
    logits = jnp.where(logits >= jnp.log(sampler.min_p), logits, -jnp.inf)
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
