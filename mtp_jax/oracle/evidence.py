"""What the logits say of each token that an engine emitted. Only a block's are ever held."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from mtp_jax.engine.programs.cached_pass import InvariantPass
from mtp_jax.engine.programs.jitted import program
from mtp_jax.engine.programs.state import Setup
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.logprobs import likeliest
from mtp_jax.oracle.imitation import Rounding
from mtp_jax.sampling.logits import Sampler, apply_penalties, filtered

TILTS = -1.0, -0.2, 0.05, 0.2, 0.5
"""Rival distributions, each the sampler's to the power of 1 - tilt: sharper, then flatter."""

_WATCHED = 8  # Rounding is measured on the emitted token and on so many of the likeliest.
_FARTHEST = 100.0  # The margin of a token that no move of the logits would allow.
_MOST_SURPRISE = 25.0


class Evidence(struct.PyTreeNode):
    """By token of an output. Margins and noise are in logits, before temperature."""

    best: Int32[np.ndarray, " T"]  # The likeliest token, after penalties.
    margin: Float[np.ndarray, " T"]  # How far logits must move for the sampler to allow the token.
    noise: Float[np.ndarray, "T roundings"]  # How far they moved under each way to round.
    depth: Float[np.ndarray, " T"]  # From the best logit to the mean: a random token's margin.
    entropy: Float[np.ndarray, " T"]  # Of the raw logits.
    raw: Float[np.ndarray, " T"]  # The token's log-probability.
    scaled: Float[np.ndarray, " T"]  # The same after temperature.
    processed: Float[np.ndarray, "T 2"]  # After every rule: bounds, as noise moves the set's edge.
    odds: Float[np.ndarray, "T tilts"]  # The log of the likelihood ratio, of each rival to ours.


def _weigh(
    setup: Setup,
    weights: Weights,
    hidden: Float32[Array, "runs L H"],
    rounding: Rounding,
    sampler: Sampler,
    tokens: Int32[Array, " L"],
    positions: Int32[Array, " L"],
) -> Evidence:
    """`hidden` is in float32, then under each rounding. `sampler` counts the tokens before."""
    model = assemble(setup.config, weights)
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits = model.logits(rows, InvariantPass(setup, positions)).reshape(*hidden.shape[:2], -1)
    logits = logits.at[1:].set(rounding.to(rounding.stored, logits[1:]))
    emitted = jax.nn.one_hot(tokens, logits.shape[-1], dtype=jnp.int32)
    counts = sampler.counts + emitted.cumsum(0) - emitted
    return jax.vmap(partial(_one_token, sampler))(logits.swapaxes(0, 1), counts, tokens, positions)


weigh = program(_weigh)


def _one_token(
    sampler: Sampler,
    logits: Float32[Array, "runs vocab"],
    counts: Int32[Array, " vocab"],
    token: Int32[Array, ""],
    position: Int32[Array, ""],
) -> Evidence:
    raw = logits[0]
    sampled = sampler.temperature > 0
    ruled = jax.vmap(lambda x: apply_penalties(x, sampler, counts, position))(logits)
    heat = jnp.where(sampled, sampler.temperature, 1)
    plain = jax.nn.log_softmax(raw)
    loose = jax.nn.log_softmax(ruled[0] / heat)

    watched = jnp.append(likeliest(ruled[0], min(_WATCHED, len(raw)))[1], token)
    moved = logits[1:, watched] - raw[watched]
    processed, odds = lax.cond(
        sampled,
        lambda: _as_sampled(sampler, ruled, loose, token),
        lambda: (jnp.full(2, loose[token]), jnp.zeros(len(TILTS))),
    )
    fields = {
        "best": watched[0],
        "margin": lax.cond(
            sampled,
            lambda: _margin(sampler, ruled[0], token),
            lambda: jnp.minimum(ruled[0].max() - ruled[0, token], _FARTHEST),
        ),
        "noise": moved.max(1) - moved.min(1),
        "depth": raw.max() - raw.mean(),
        "entropy": -(jnp.exp(plain) * plain).sum(),
        "raw": plain[token],
        "scaled": jax.nn.log_softmax(raw / heat)[token],
        "processed": processed,
        "odds": odds,
    }
    return Evidence(**fields)  # type: ignore[arg-type]


def _as_sampled(
    sampler: Sampler,
    ruled: Float32[Array, "runs vocab"],
    loose: Float32[Array, " vocab"],
    token: Int32[Array, ""],
) -> tuple[Float32[Array, " 2"], Float32[Array, " tilts"]]:
    """Bounds on the token's log-probability after filtering, and the odds of each rival.

    A likelihood ratio has a mean of 1 under our sampler. It is lowered by as much as rounding
    changes that mean, so that it stays at most 1 under an honest engine's.
    """
    chances = jax.vmap(lambda x: jax.nn.softmax(filtered(x, sampler)))(ruled)
    least = jnp.where(chances[0] > 0, loose, 0).min()
    surprise = jnp.minimum(-jnp.maximum(loose, least), _MOST_SURPRISE)
    tilted = jnp.array(TILTS)[:, None] * surprise
    means = jnp.log(jnp.einsum("rv,tv->rt", chances, jnp.exp(tilted), precision="highest"))
    odds = tilted[:, token] - means[0] - jnp.abs(means[1:] - means[0]).max(0)

    # Noise may move the two least likely tokens out of the set, or two like them into it.
    kept = jnp.where(chances[0] > 0, jnp.exp(loose), 0).sum()
    edge = 2 * jnp.exp(least)
    sums = jnp.clip(jnp.stack([kept + edge, kept - edge]), jnp.exp(loose[token]) + 1e-30, 1)
    return loose[token] - jnp.log(sums), odds


def _margin(sampler: Sampler, logits: Float32[Array, " vocab"], token: Int32[Array, ""]) -> Array:
    """The least rise, of the token and of those that it passes, that lets it through the filters.

    Top-p is taken over the whole vocabulary, which allows most: engines differ in that.
    """
    mass = jax.nn.softmax(logits / sampler.temperature)
    heat = sampler.temperature

    def allowed(rise: Array) -> Array:
        above = logits > logits[token] + rise
        ahead = jnp.where(above, mass, 0).sum()
        behind = jnp.where(above, 0, mass).sum()
        in_top_p = ahead * (1 - sampler.top_p) * jnp.exp(-rise / heat) <= behind * sampler.top_p
        in_top_k = (sampler.top_k <= 0) | (above.sum() < sampler.top_k)
        in_min_p = logits[token] + rise >= logits.max() + heat * jnp.log(sampler.min_p)
        return in_top_p & in_top_k & in_min_p & jnp.isfinite(logits[token])

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bounds[0] * bounds[1])
        enough = allowed(middle)
        return jnp.where(enough, bounds[0], middle), jnp.where(enough, middle, bounds[1])

    _, least = lax.fori_loop(0, 14, halve, (jnp.float32(1e-6), jnp.float32(_FARTHEST)))
    return jnp.where(allowed(jnp.float32(0)), 0, least)
