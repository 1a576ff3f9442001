"""Reduces our logits to a few statistics about each token that the engine under test emitted.

This runs on the device for one block of tokens at a time, so a long output's logits are never held.
The axis `runs` is the plain float32 run, followed by one run for each simulated rounding.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32, UInt32

from mtp_jax.engine.custom_programs import Setup, all_logits, program
from mtp_jax.model.network import Weights
from mtp_jax.ops.logprobs import top_k
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.request import Rules
from mtp_jax.oracle.scoring.rounding import Rounding
from mtp_jax.sampling.logits import Sampler, apply_penalties, filtered
from mtp_jax.sampling.masks import unpacked
from mtp_jax.text.frontend import Frontend

_NEVER = np.int32(2**31 - 1)

TILTS = -1.0, -0.2, 0.05, 0.2, 0.5
"""The alternative hypotheses of the likelihood tests.

Each is the sampler's distribution raised to the power 1 - tilt, so a negative tilt makes it sharper
and a positive one flatter.
"""

_NOISE_TOP_K = 8  # Noise is measured on the emitted token and on this many of the top tokens.
_MAX_MARGIN = 100.0  # The margin of a token that no change of the logits would allow.
_MAX_SURPRISAL = 25.0
_HALF_ULP = 2.0**-24  # Of a float32, relative to its value.
_BISECTION_STEPS = 14
_MAX_DISPUTED = 1e-3  # The most probability on which engines' constraints may differ at a token.


class EngineSampler(struct.PyTreeNode):
    """Our sampler, under the rules of the engine under test.

    Its fields are arrays, so that all engines share one compiled program.
    """

    sampler: Sampler
    filter_temperature: Float32[Array, ""]  # The temperature at which top-p and min-p are applied.
    min_p_last: Bool[Array, ""]
    may_filter_jointly: Bool[Array, ""]

    @staticmethod
    def under(sampler: Sampler, rules: Rules) -> "EngineSampler":
        has_both = sampler.top_k > 0 and sampler.top_p < 1
        temperature = 1 if rules.filters_before_temperature else sampler.temperature
        flags = np.bool_(rules.min_p_last), np.bool_(rules.may_filter_jointly and has_both)
        return EngineSampler(sampler, np.float32(temperature), *flags)  # type: ignore[arg-type]

    @staticmethod
    def of(output: Output, frontend: Frontend) -> "EngineSampler":
        """Its counts are still to be filled in."""
        rules = output.rules
        params = replace(output.params, temperature=0) if output.greedy else output.params
        ends = output.engine.end_tokens(frontend).union(params.stop_token_ids or ())
        bans = rules.bans_end_tokens and params.ignore_eos
        bad = output.constraint.ours.bad_tokens if output.constraint else ()
        sampler = Sampler.of(params, 0, output.prompt, ends, frontend.vocab_size, False, bad)
        if bans:
            sampler = sampler.replace(first_end_position=_NEVER)
        if not rules.repetition_counts_prompt or rules.penalty_window is not None:
            sampler = sampler.replace(in_prompt=np.zeros_like(sampler.in_prompt))
        return EngineSampler.under(sampler, rules)

    def probs(self, logits: Float32[Array, " vocab"]) -> Float32[Array, " vocab"]:
        """The distribution that it draws from, given the logits after penalties."""
        return self._over(self._kept(logits, self.sampler), logits)

    def joint_probs(self, logits: Float32[Array, " vocab"]) -> Float32[Array, " vocab"]:
        """The same if top-p ignores top-k. It is all zeros unless the engine may do that."""

        def joint() -> Array:
            without_top_k = self._kept(logits, self.sampler.replace(top_k=jnp.int32(0)))
            without_top_p = self._kept(logits, self.sampler.replace(top_p=jnp.float32(1)))
            return self._over(without_top_k & without_top_p, logits)

        return lax.cond(self.may_filter_jointly, joint, lambda: jnp.zeros_like(logits))

    def _kept(self, logits: Float32[Array, " vocab"], sampler: Sampler) -> Bool[Array, " vocab"]:
        first_min_p = jnp.where(self.min_p_last, 0, sampler.min_p)
        first = sampler.replace(temperature=self.filter_temperature, min_p=first_min_p)
        scaled = filtered(logits, first)
        return jnp.isfinite(scaled) & (scaled >= jnp.log(sampler.min_p))

    def _over(
        self, kept: Bool[Array, " vocab"], logits: Float32[Array, " vocab"]
    ) -> Float32[Array, " vocab"]:
        return jax.nn.softmax(jnp.where(kept, logits / self.sampler.temperature, -jnp.inf))


def penalised_tokens(output: Output, count: int) -> list[int]:
    """The tokens that the penalties count once the output has `count` tokens."""
    window = output.rules.penalty_window
    if window is None:
        return output.tokens[:count]
    return (output.prompt + output.tokens[:count])[max(len(output.prompt) + count - window, 0) :]


def forgotten_tokens(output: Output) -> Int32[np.ndarray, " T"]:
    """The token that leaves the penalties' window as each of the output's joins it, or -1."""
    window = output.rules.penalty_window
    if window is None:
        return np.full(len(output.tokens), -1, np.int32)
    leaving = np.arange(len(output.prompt), output.length) - min(window, output.length)
    everything = np.array(output.prompt + output.tokens, np.int32)
    return np.where(leaving >= 0, everything[leaving], -1).astype(np.int32)


class Evidence(struct.PyTreeNode):
    """Statistics for each token of an output. Margins and noise are in logits, before temperature.

    The arrays are JAX's while they are computed, and NumPy's afterwards.
    """

    top_token: Int32[np.ndarray | Array, "*T"]  # The most likely token, after penalties.
    # How far the logits must move for the sampler to allow the emitted token.
    token_margin: Float[np.ndarray | Array, "*T"]
    # How far they moved under each simulated rounding.
    noise: Float[np.ndarray | Array, "*T roundings"]
    # A random token's margin: the top logit less the mean.
    random_margin: Float[np.ndarray | Array, "*T"]
    entropy: Float[np.ndarray | Array, "*T"]  # The entropy of the raw logits.
    raw_logprob: Float[np.ndarray | Array, "*T"]
    scaled_logprob: Float[np.ndarray | Array, "*T"]  # After temperature.
    # After penalties and filters. It is a range, because noise can change which tokens are kept.
    processed_logprob_bounds: Float[np.ndarray | Array, "*T 2"]
    # The log-likelihood ratio of each tilt to the sampler.
    log_ratios: Float[np.ndarray | Array, "*T tilts"]
    # Whether engines agree closely enough on what a constraint allows for the token to be judged.
    is_judged: Bool[np.ndarray | Array, "*T"]
    # The most that a constraint can have raised the raw and the scaled log-probability.
    masking_gain: Float[np.ndarray | Array, "*T 2"]
    # The most that the raw one rises if the softmax is summed term by term in float32, as in
    # llama.cpp. Once the sum holds the top token, it drops whatever is too small to change it.
    summing_gain: Float[np.ndarray | Array, "*T"]
    lead: Float[np.ndarray | Array, "*T"]  # Of the top token over the next, after penalties.


def _block_evidence(
    setup: Setup,
    weights: Weights,
    hidden: Float32[Array, "runs L H"],
    rounding: Rounding,
    theirs: EngineSampler,
    tokens: Int32[Array, " L"],
    forgotten: Int32[Array, " L"],
    positions: Int32[Array, " L"],
    masks: UInt32[Array, "L 2 words"],
) -> Evidence:
    """Compute the evidence for a block. The sampler's counts are those at the block's start.

    As each token joins the counts, the one in `forgotten` leaves them, unless it is -1.
    """
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits = all_logits(setup, weights, rows).reshape(*hidden.shape[:2], -1)
    logits = logits.at[1:].set(rounding.as_stored(logits[1:]))
    one_hot = partial(jax.nn.one_hot, num_classes=logits.shape[-1], dtype=jnp.int32)
    changes = one_hot(tokens) - one_hot(forgotten)
    counts = theirs.sampler.counts + changes.cumsum(0) - changes
    for_each_token = jax.vmap(partial(token_evidence, theirs))
    return for_each_token(logits.swapaxes(0, 1), counts, tokens, positions, masks)


block_evidence = program(_block_evidence)


def token_evidence(
    theirs: EngineSampler,
    logits: Float32[Array, "runs vocab"],
    counts: Int32[Array, " vocab"],
    token: Int32[Array, ""],
    position: Int32[Array, ""],
    masks: UInt32[Array, "2 words"],
) -> Evidence:
    """Compute the evidence for one token. `counts` covers the output before it.

    `masks` holds the tokens that the engine's constraint certainly allowed, and those that it may.
    """
    sampler = theirs.sampler
    raw = logits[0]
    is_sampled = sampler.temperature > 0
    penalised = jax.vmap(lambda run: apply_penalties(run, sampler, counts, position))(logits)
    certain, possible = (unpacked(mask, len(raw)) for mask in masks)
    penalised = jnp.where(possible, penalised, -jnp.inf)
    temperature = jnp.where(is_sampled, sampler.temperature, 1)
    raw_logprobs = jax.nn.log_softmax(raw)
    unfiltered_logprobs = jax.nn.log_softmax(penalised[0] / temperature)

    top_logits, top_tokens = top_k(penalised[0], min(_NOISE_TOP_K, len(raw)))
    watched = jnp.append(top_tokens, token)
    shifts = logits[1:, watched] - raw[watched]
    bounds, log_ratios = lax.cond(
        is_sampled,
        lambda: _sampled_statistics(theirs, penalised, unfiltered_logprobs, token),
        lambda: (jnp.full(2, unfiltered_logprobs[token]), jnp.zeros(len(TILTS))),
    )
    token_margin = lax.cond(
        is_sampled,
        lambda: _sampled_margin(theirs, penalised[0], token),
        lambda: jnp.minimum(penalised[0].max() - penalised[0, token], _MAX_MARGIN),
    )
    is_judged = jnp.where(certain, 0, jnp.exp(unfiltered_logprobs)).sum() <= _MAX_DISPUTED
    scaled_logprobs = jax.nn.log_softmax(raw / temperature)
    both = jnp.stack([raw_logprobs, scaled_logprobs])
    kept = jax.nn.logsumexp(both, axis=1, where=certain.at[token].set(True))
    # Engines' masks may still differ by a little where the token is judged.
    slack = jnp.where((certain == possible).all(), 0, 2 * _MAX_DISPUTED)
    unknown_bounds = jnp.array([-jnp.inf, 0])
    return Evidence(
        is_judged=is_judged,
        masking_gain=jnp.where(certain.all(), 0, -kept),
        summing_gain=jnp.minimum(jnp.exp(raw_logprobs), _HALF_ULP).sum(),
        lead=top_logits[0] - top_logits[1],
        top_token=jnp.where(is_judged, watched[0], token),
        token_margin=jnp.where(is_judged, token_margin, 0),
        noise=shifts.max(1) - shifts.min(1),
        random_margin=raw.max() - raw.mean(),
        entropy=-(jnp.exp(raw_logprobs) * raw_logprobs).sum(),
        raw_logprob=raw_logprobs[token],
        scaled_logprob=scaled_logprobs[token],
        processed_logprob_bounds=jnp.where(
            is_judged, bounds + jnp.array([0, slack]), unknown_bounds
        ),
        log_ratios=jnp.where(is_judged, log_ratios, 0),
    )


def _sampled_statistics(
    theirs: EngineSampler,
    penalised: Float32[Array, "runs vocab"],
    unfiltered_logprobs: Float32[Array, " vocab"],
    token: Int32[Array, ""],
) -> tuple[Float32[Array, " 2"], Float32[Array, " tilts"]]:
    """Return bounds on the token's log-probability after filtering, and the log-likelihood ratios.

    A likelihood ratio has a mean of 1 under our sampler. Each is lowered by as much as simulated
    rounding or another order of filters changes that mean, so that the mean stays at most 1 under a
    correct engine's sampler.
    """
    joint = theirs.joint_probs(penalised[0])
    probs = jax.vmap(theirs.probs)(penalised)
    probs = jnp.concatenate([probs, jnp.where(joint.any(), joint, probs[0])[None]])
    lowest_kept = jnp.where(probs[0] > 0, unfiltered_logprobs, 0).min()
    surprisal = jnp.minimum(-jnp.maximum(unfiltered_logprobs, lowest_kept), _MAX_SURPRISAL)
    tilted = jnp.array(TILTS)[:, None] * surprisal
    log_means = jnp.log(jnp.einsum("rv,tv->rt", probs, jnp.exp(tilted), precision="highest"))
    log_ratios = tilted[:, token] - log_means[0] - jnp.abs(log_means[1:] - log_means[0]).max(0)

    # Noise may drop the two least likely tokens that are kept, or add two more like them.
    kept_masses = jnp.where(probs[jnp.array([-1, 0])] > 0, jnp.exp(unfiltered_logprobs), 0).sum(1)
    edge_mass = 2 * jnp.exp(lowest_kept)
    masses = kept_masses + jnp.stack([edge_mass, -edge_mass])
    masses = jnp.clip(masses, jnp.exp(unfiltered_logprobs[token]) + 1e-30, 1)
    return unfiltered_logprobs[token] - jnp.log(masses), log_ratios


def _sampled_margin(
    theirs: EngineSampler, logits: Float32[Array, " vocab"], token: Int32[Array, ""]
) -> Float32[Array, ""]:
    """Find the smallest rise in logits that lets a token through top-k, top-p and min-p.

    The tokens that it overtakes rise with it. Engines differ on whether top-p comes before or after
    top-k, so it is taken over the whole vocabulary here, which allows the most tokens.
    """
    sampler = theirs.sampler
    temperature = theirs.filter_temperature
    probs = jax.nn.softmax(logits / temperature)

    def is_allowed(rise: Float32[Array, ""]) -> Bool[Array, ""]:
        above = logits > logits[token] + rise
        mass_above = jnp.where(above, probs, 0).sum()
        mass_below = jnp.where(above, 0, probs).sum()
        scaled_above = mass_above * (1 - sampler.top_p) * jnp.exp(-rise / temperature)
        in_top_p = scaled_above <= mass_below * sampler.top_p
        in_top_k = (sampler.top_k <= 0) | (above.sum() < sampler.top_k)
        in_min_p = logits[token] + rise >= logits.max() + temperature * jnp.log(sampler.min_p)
        return in_top_p & in_top_k & in_min_p & jnp.isfinite(logits[token])

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        is_enough = is_allowed(middle)
        return jnp.where(is_enough, low, middle), jnp.where(is_enough, middle, high)

    start = jnp.float32(1e-6), jnp.float32(_MAX_MARGIN)
    _, smallest = lax.fori_loop(0, _BISECTION_STEPS, bisect, start)
    return jnp.where(is_allowed(jnp.float32(0)), 0, smallest)
