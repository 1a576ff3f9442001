"""Reduces our logits to a few statistics about each token that the engine under test emitted.

This runs on the device for one block of tokens at a time, so a long output's logits are never held.
The axis `runs` is the plain float32 run, followed by one run for each simulated rounding. Those
runs' logits are computed only for the likeliest tokens and the emitted one.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32, UInt32

from mtp_jax.engine.custom_programs import Setup, all_logits, logits_of, program
from mtp_jax.model.network import Weights, assemble
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.request import Rules
from mtp_jax.oracle.scoring.candidates import Candidates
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

    def keeps_only(self, best: Float32[Array, " K"], rest: Float32[Array, ""]) -> Bool[Array, ""]:
        """Whether the filters need no logits but these largest ones, and keep no other token."""
        sampler = self.sampler
        by_top_p = (self._top_p(sampler, rest) < 1) & (self.min_p_last | (sampler.min_p == 0))
        without_top_k = (sampler.top_k <= 0) & (by_top_p | self._min_p_drops_last(best))
        return without_top_k | ((sampler.top_k > 0) & (sampler.top_k < len(best)))

    def probs(self, logits: Float32[Array, " n"], rest: Float32[Array, ""]) -> Float32[Array, " n"]:
        """The distribution that it draws from, given the logits after penalties.

        `rest` is the probability of all other tokens relative to these, as the filters see it.
        """
        return self._over(self._kept(logits, self.sampler, rest), logits)

    def joint_probs(
        self, logits: Float32[Array, " n"], rest: Float32[Array, ""]
    ) -> Float32[Array, " n"]:
        """The same if top-p ignores top-k. It is all zeros unless the engine may do that."""

        def joint() -> Array:
            without_top_k = self._kept(logits, self.sampler.replace(top_k=jnp.int32(0)), rest)
            without_top_p = self._kept(logits, self.sampler.replace(top_p=jnp.float32(1)), rest)
            return self._over(without_top_k & without_top_p, logits)

        return lax.cond(self.may_filter_jointly, joint, lambda: jnp.zeros_like(logits))

    def _kept(
        self, logits: Float32[Array, " n"], sampler: Sampler, rest: Float32[Array, ""]
    ) -> Bool[Array, " n"]:
        rest = jnp.where(~self.min_p_last & self._min_p_drops_last(logits), 0, rest)
        first = sampler.replace(
            temperature=self.filter_temperature,
            min_p=jnp.where(self.min_p_last, 0, sampler.min_p),
            top_p=self._top_p(sampler, rest),
        )
        scaled = filtered(logits, first)
        return jnp.isfinite(scaled) & (scaled >= jnp.log(sampler.min_p))

    @staticmethod
    def _top_p(sampler: Sampler, rest: Float32[Array, ""]) -> Float32[Array, ""]:
        """As a share of the given tokens. Top-k drops all others before top-p sees them."""
        return jnp.minimum(sampler.top_p * (1 + jnp.where(sampler.top_k > 0, 0, rest)), 1)

    def _min_p_drops_last(self, logits: Float32[Array, " n"]) -> Bool[Array, ""]:
        least = logits.min(where=jnp.isfinite(logits), initial=jnp.inf)
        return least - logits.max() < self.filter_temperature * jnp.log(self.sampler.min_p)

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
    candidates: Candidates | None = None  # What a seed is replayed on.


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
    count: Int32[Array, ""],
) -> Evidence:
    """Compute the evidence for the first `count` tokens of a block, one after another.

    The sampler's counts are those at the block's start. As each token joins the counts, the one in
    `forgotten` leaves them, unless it is -1.
    """
    logits = all_logits(setup, weights, hidden[0])
    table = assemble(setup.config, weights).output_matrix

    def evidence_at(at: Int32[Array, ""], counts: Int32[Array, " vocab"]) -> Evidence:
        def simulated(ids: Int32[Array, " n"]) -> Float32[Array, "roundings n"]:
            each = jnp.broadcast_to(ids, (len(hidden) - 1, len(ids)))
            return rounding.as_stored(logits_of(setup, table, hidden[1:, at], each))

        own = tokens[at], positions[at], masks[at]
        return token_evidence(theirs, logits[at], simulated, counts, *own)

    def add_token(at: Int32[Array, ""], carry: tuple[Array, Evidence]) -> tuple[Array, Evidence]:
        counts, found = carry
        found = jax.tree.map(lambda x, one: x.at[at].set(one), found, evidence_at(at, counts))
        ids = jnp.arange(len(counts))
        return counts + (ids == tokens[at]) - (ids == forgotten[at]), found

    counts = theirs.sampler.counts
    shapes = jax.eval_shape(evidence_at, count, counts)
    empty = jax.tree.map(lambda x: jnp.zeros((len(tokens), *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, add_token, (counts, empty))[1]


block_evidence = program(_block_evidence)


def token_evidence(
    theirs: EngineSampler,
    raw: Float32[Array, " vocab"],
    simulated: Callable[[Int32[Array, " n"]], Float32[Array, "roundings n"]],
    counts: Int32[Array, " vocab"],
    token: Int32[Array, ""],
    position: Int32[Array, ""],
    masks: UInt32[Array, "2 words"],
) -> Evidence:
    """Compute the evidence for one token. `counts` covers the output before it.

    `simulated` gives the logits of some tokens under each rounding. `masks` holds the tokens that
    the engine's constraint certainly allowed, and those that it may.
    """
    sampler = theirs.sampler
    is_sampled = sampler.temperature > 0
    temperature = jnp.where(is_sampled, sampler.temperature, 1)
    possible = unpacked(masks[1], len(raw))
    penalised = jnp.where(possible, apply_penalties(raw, sampler, counts, position), -jnp.inf)
    candidates = Candidates.of(penalised, token, temperature, theirs.filter_temperature)
    ids = jnp.append(candidates.tokens, token)
    shifts = simulated(ids) - raw[ids]
    watched = jnp.hstack([shifts[:, :_NOISE_TOP_K], shifts[:, -1:]])

    total = jnp.exp(candidates.logits / temperature).sum() + candidates.rest.sum()
    is_listed = (ids[:-1] == token).any()
    total += jnp.where(is_listed, 0, jnp.exp(candidates.own_logit / temperature))
    unfiltered_logprobs = (penalised - penalised[ids[0]]) / temperature - jnp.log(total)
    raw_logprobs = jax.nn.log_softmax(raw)
    raw_probs = jnp.exp(raw_logprobs)

    def sampled() -> tuple[Array, ...]:
        return (
            _sampled_margin(theirs, penalised, token),
            jax.nn.log_softmax(raw / temperature)[token],
            *_sampled_statistics(theirs, penalised, unfiltered_logprobs, candidates, ids, shifts),
        )

    def greedy() -> tuple[Array, ...]:
        margin = jnp.minimum(-candidates.own_logit, _MAX_MARGIN)
        bounds = jnp.full(2, unfiltered_logprobs[token])
        return margin, raw_logprobs[token], bounds, jnp.zeros(len(TILTS))

    def constrained() -> tuple[Array, Array]:
        certain = unpacked(masks[0], len(raw))
        disputed = jnp.where(certain, 0, jnp.exp(unfiltered_logprobs)).sum()
        both = jnp.stack([raw_logprobs, jax.nn.log_softmax(raw / temperature)])
        kept = jax.nn.logsumexp(both, axis=1, where=certain.at[token].set(True))
        return disputed <= _MAX_DISPUTED, jnp.where(certain.all(), 0, -kept)

    token_margin, scaled_logprob, bounds, log_ratios = lax.cond(is_sampled, sampled, greedy)
    is_free = (~masks[0] == 0).all()
    is_judged, masking_gain = lax.cond(is_free, lambda: (is_free, jnp.zeros(2)), constrained)
    # Engines' masks may still differ by a little where the token is judged.
    slack = jnp.where((masks[0] == masks[1]).all(), 0, 2 * _MAX_DISPUTED)
    unknown_bounds = jnp.array([-jnp.inf, 0])
    return Evidence(
        is_judged=is_judged,
        masking_gain=masking_gain,
        summing_gain=jnp.minimum(raw_probs, _HALF_ULP).sum(),
        lead=-candidates.logits[1],
        top_token=jnp.where(is_judged, ids[0], token),
        token_margin=jnp.where(is_judged, token_margin, 0),
        noise=watched.max(1) - watched.min(1),
        random_margin=raw.max() - raw.mean(),
        entropy=-(raw_probs * raw_logprobs).sum(),
        raw_logprob=raw_logprobs[token],
        scaled_logprob=scaled_logprob,
        processed_logprob_bounds=jnp.where(
            is_judged, bounds + jnp.array([0, slack]), unknown_bounds
        ),
        log_ratios=jnp.where(is_judged, log_ratios, 0),
        candidates=candidates,
    )


def _sampled_statistics(
    theirs: EngineSampler,
    penalised: Float32[Array, " vocab"],
    unfiltered_logprobs: Float32[Array, " vocab"],
    candidates: Candidates,
    ids: Int32[Array, " n"],
    shifts: Float32[Array, "roundings n"],
) -> tuple[Float32[Array, " 2"], Float32[Array, " tilts"]]:
    """`ids` are the candidates and then the emitted token. Most filters keep no other token."""
    best, token = jnp.asarray(candidates.logits), ids[-1]
    rest = jnp.maximum(
        candidates.filter_total / jnp.exp(best / theirs.filter_temperature).sum() - 1, 0
    )

    def among_candidates() -> tuple[Array, Array]:
        runs = jnp.vstack([best, best + shifts[:, :-1]])
        probs = jax.vmap(theirs.probs, (0, None))(runs, rest)
        joint = theirs.joint_probs(best, rest)
        return _statistics(probs, joint, unfiltered_logprobs[ids[:-1]], unfiltered_logprobs[token])

    def over_the_vocabulary() -> tuple[Array, Array]:
        """The other tokens are taken to move as the less likely half of the candidates do."""
        own = theirs.probs(penalised, jnp.float32(0))
        relative = shifts - shifts[:, len(best) // 2 : -1].mean(1, keepdims=True)
        gains = jnp.exp(jnp.clip(relative / theirs.sampler.temperature, -30, 30))
        moved = jnp.stack([own] * len(shifts)).at[:, ids].set(own[ids] * gains)
        probs = jnp.vstack([own, moved / moved.sum(1, keepdims=True)])
        joint = theirs.joint_probs(penalised, jnp.float32(0))
        return _statistics(probs, joint, unfiltered_logprobs, unfiltered_logprobs[token])

    return lax.cond(theirs.keeps_only(best, rest), among_candidates, over_the_vocabulary)


def _statistics(
    probs: Float32[Array, "runs n"],
    joint: Float32[Array, " n"],
    unfiltered_logprobs: Float32[Array, " n"],
    own_logprob: Float32[Array, ""],
) -> tuple[Float32[Array, " 2"], Float32[Array, " tilts"]]:
    """Return bounds on the token's log-probability after filtering, and the log-likelihood ratios.

    A likelihood ratio has a mean of 1 under our sampler. Each is lowered by as much as simulated
    rounding or another order of filters changes that mean, so that the mean stays at most 1 under a
    correct engine's sampler.
    """
    probs = jnp.concatenate([probs, jnp.where(joint.any(), joint, probs[0])[None]])
    lowest_kept = jnp.where(probs[0] > 0, unfiltered_logprobs, 0).min()

    def tilted(logprobs: Float32[Array, " _"]) -> Float32[Array, "tilts _"]:
        surprisal = jnp.minimum(-jnp.maximum(logprobs, lowest_kept), _MAX_SURPRISAL)
        return jnp.array(TILTS)[:, None] * surprisal

    weights = jnp.exp(tilted(unfiltered_logprobs))
    log_means = jnp.log(jnp.einsum("rv,tv->rt", probs, weights, precision="highest"))
    allowance = jnp.abs(log_means[1:] - log_means[0]).max(0)
    log_ratios = tilted(own_logprob[None])[:, 0] - log_means[0] - allowance

    # Noise may drop the two least likely tokens that are kept, or add two more like them.
    kept_masses = jnp.where(probs[jnp.array([-1, 0])] > 0, jnp.exp(unfiltered_logprobs), 0).sum(1)
    edge_mass = 2 * jnp.exp(lowest_kept)
    masses = kept_masses + jnp.stack([edge_mass, -edge_mass])
    masses = jnp.clip(masses, jnp.exp(own_logprob) + 1e-30, 1)
    return own_logprob - jnp.log(masses), log_ratios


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
    steps = jnp.where(is_allowed(jnp.float32(0)), 0, _BISECTION_STEPS)
    return jnp.where(steps > 0, lax.fori_loop(0, steps, bisect, start)[1], 0)
