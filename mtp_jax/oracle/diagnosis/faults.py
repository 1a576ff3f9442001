"""Hypotheses that the engine is at fault.

It may misread the config, which affects every token, or something may happen to a request's state
at the token where it goes wrong. Both are replayed. Other faults are known only by their pattern.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter

import numpy as np

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.limits import BLOCK
from mtp_jax.oracle.diagnosis.deviation import Misreading, StateFault
from mtp_jax.oracle.diagnosis.sample import MAX_TOKENS, Run, Sample, Suspect, binomial_tail
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import Fits

# The values that engines fall back on, and that other models have.
_THETAS = 1e4, 1e6, 1e7
_ROTARY_FACTORS = 0.25, 0.5, 1.0
_EPSILONS = 1e-6, 1e-5, 1e-4, 1e-12
# Wrong gains, with how far each is from the right one.
_GAINS = {"weight": -1, "2 + weight": 1}
_PLAIN_GAINS = {"1 + weight": 1}

_CHECK_THE_KEY = (
    "Check which value of {key} the engine loads. If the change is intended, give it in "
    "--hf-overrides."
)
_CHECK_THE_GAIN = "Check that the converter and the engine add the 1 exactly once between them."
_CHECK_THE_PLAIN_GAIN = (
    "This model's gain is the weight itself, so check that nothing adds 1 to it."
)

_DELAYS = 0, 2  # By how many tokens a fault may precede its first sign.
_SNAPSHOT_LAGS = 2, 8, 32  # By how many tokens a prefix cache's snapshot may be too early.
_PARTNERS = 3
_FAR = 4  # Times the noise.
_MIN_OUTPUTS = 3
_DECISIVE = 30
_EARLY = 8
_FIRST_TOKENS = 12  # Of so many outputs.

Trial = Sequence[Run]
"""Its last run is the suspect's. One before that saves a state for it."""

_RUN = 4
_MIN_TOKENS = 6
_DRAFT_BY_CHANCE = 0.5  # A token that is wrong for another reason is often a draft too.
_SIGNIFICANT = 0.01


def config_faults(sample: Sample) -> list[Cause]:
    runs = [Run(suspect.output) for suspect in sample.suspects]
    config = sample.scorer.setup.config
    causes = []
    for key, values in groupby(_misreadings(config), itemgetter(0)):
        explained, value = max(
            (sample.explained(sample.rescored(runs, misreading)), value)
            for _, value, misreading in values
        )
        if key == "norm_gain":
            next_step = _CHECK_THE_PLAIN_GAIN if config.plain_gains else _CHECK_THE_GAIN
            causes += sample.cause(key, explained, f"with a gain of {value}", next_step)
        else:
            next_step = _CHECK_THE_KEY.format(key=key)
            causes += sample.cause(key, explained, f"with {key}={value}", next_step)
    return causes


def _misreadings(config: ModelConfig) -> Iterator[tuple[str, str, Misreading]]:
    """Yield each key with a wrong value of it, and the model that this gives."""
    if mixture := next((mlp for mlp in config.mlps if isinstance(mlp, Mixture)), None):
        other = replace(mixture, renormalise=not mixture.renormalise)
        value = str(other.renormalise).lower()
        yield "norm_topk_prob", value, Misreading.of(config, replace(config, mlps=(other,)))
    for theta in _THETAS:
        if theta != config.rope_theta:
            read = replace(config, rope_theta=theta)
            yield "rope_theta", f"{theta:.0f}", Misreading.of(config, read)
    for factor in _ROTARY_FACTORS:
        if (rotary_dim := int(config.head_dim * factor) // 2 * 2) not in (0, config.rotary_dim):
            read = replace(config, rotary_dim=rotary_dim)
            yield "partial_rotary_factor", f"{factor:g}", Misreading.of(config, read)
    for eps in _EPSILONS:
        if config.norm_eps not in (0, eps):
            yield "rms_norm_eps", f"{eps:g}", Misreading.of(config, replace(config, norm_eps=eps))
    for value, offset in (_PLAIN_GAINS if config.plain_gains else _GAINS).items():
        yield "norm_gain", value, Misreading.of(config, config, offset)


def state_faults(sample: Sample, suspects: Sequence[Suspect]) -> list[Cause]:
    stale = sample.cause(
        "stale_state",
        _explained(sample, _stale),
        "with the state put back to an earlier one, or to zero,",
        "Try the engine with its prefix cache off, and then with speculation off.",
    )
    swapped = sample.cause(
        "swapped_requests",
        _explained(sample, partial(_swapped, suspects=suspects)),
        "with the state of another output that goes wrong",
        "Try one request at a time, and check how slots are indexed when the batch changes.",
    )
    # After its first token, a shift depends on where the engine's steps end, which is not known.
    first_tokens = [replace(one, width=1) for one in suspects if one.scored.has_logprobs]
    narrow = Sample(sample.scorer, sample.precision, first_tokens, _FIRST_TOKENS)
    shifted = [
        one.cause(
            "shifted_convolution",
            _explained(one, _shifted),
            "with the convolution's history shifted by a token",
            "Check how the convolution's state is rolled back after drafts are verified.",
        )
        for one in (sample, narrow)
        if one is sample or len(one.suspects) >= _FIRST_TOKENS // 2
    ]
    return [*stale, *swapped, *max(shifted, key=lambda found: [x.explained for x in found])]


def leftover_state(suspects: Sequence[Suspect], fits: Fits) -> list[Cause]:
    """A wrong model or setting would spoil every first token, and a fault of decode none."""
    wrong = sum(one.scored.has_logprobs and one.ratios[0] > _FAR for one in suspects)
    right = sum(fit.scored.has_logprobs and not fit.finding for fit in fits.each)
    if 2 * wrong <= len(suspects) or min(wrong, right) < _MIN_OUTPUTS:
        return []
    evidence = (
        f"{wrong} of {len(suspects)} failures are far off at their first token, although {right} "
        "other outputs fit throughout."
    )
    next_step = "Check that a slot's recurrent state is cleared when a new request takes it."
    return [Cause("leftover_state", "possible", evidence, next_step)]


def _explained(sample: Sample, trials_of: Callable[[Suspect], Iterable[Trial]]) -> float:
    """Each suspect is given whichever of its own trials fits it best."""
    best = []
    for suspect in sample.suspects:
        trials = list(trials_of(suspect))
        rescored = sample.rescored([run for trial in trials for run in trial])
        own = [rescored[end - 1] for end in accumulate(map(len, trials))]
        best.append(min(own, key=suspect.misfit, default=suspect.scored))
    return sample.explained(best)


def _stale(suspect: Suspect) -> Iterator[Trial]:
    """The state before position 0 is zero, so saving that one stands for a reset."""
    output = suspect.output
    prompt = len(output.prompt)
    for delay in _DELAYS:
        at = suspect.position - delay
        yield from ([Run(output, StateFault(save, at))] for save in (0, prompt) if save < at)
    boundary = (prompt - 1) // BLOCK * BLOCK
    if suspect.onset < _EARLY and boundary:
        for lag in (*_SNAPSHOT_LAGS, boundary):
            yield [Run(output, StateFault(boundary - lag, boundary))]


def _swapped(suspect: Suspect, suspects: Sequence[Suspect]) -> Iterator[Trial]:
    """A swap damages both requests. The likeliest partners go wrong after about as many tokens."""
    others = [one for one in suspects if one is not suspect and one.output.length <= MAX_TOKENS]
    for other in sorted(others, key=lambda one: abs(one.onset - suspect.onset))[:_PARTNERS]:
        saving = Run(other.output, StateFault(save=other.position))
        at = suspect.position
        yield [saving, Run(suspect.output, StateFault(restore=at, restore_history=at))]


def _shifted(suspect: Suspect) -> Iterator[Trial]:
    yield [Run(suspect.output, StateFault(shift=suspect.position))]


def nan_logits(suspects: Sequence[Suspect]) -> list[Cause]:
    """The largest of a row of NaN is taken to be its first entry."""
    runs = [one for one in suspects if one.output.tokens[one.onset :][:_RUN] == [0] * _RUN]
    count = sum(not replace(one, width=_RUN).has_right_logits for one in runs)
    if 2 * count <= len(suspects):
        return []
    evidence = f"{count} of {len(suspects)} failures begin with a run of token 0."
    next_step = "Look for NaN in the state or the KV cache. vLLM has VLLM_COMPUTE_NANS_IN_LOGITS=1."
    return [Cause("nan_logits", "likely", evidence, next_step, count / len(suspects), True)]


def wrong_logprobs(fits: Fits) -> list[Cause]:
    """If the logits were as far off as these are, other tokens would have been chosen."""
    greedy = [one for one in fits.suspects if one.output.greedy]
    decisive = sum(
        ((one.logprob_fit.margin > one.evidence.lead + one.noise) & one.ends_new_ngram).sum()
        for one in greedy
    )
    wrong = sum((one.token_margin > one.noise).sum() for one in greedy)
    if decisive < _DECISIVE * (1 + wrong):
        return []
    evidence = (
        f"{decisive} log-probabilities are off by more than their token's lead, but only {wrong} "
        "tokens are wrong."
    )
    next_step = "Check which row of the logits is reported for each accepted draft."
    return [Cause("wrong_logprobs", "likely", evidence, next_step)]


def faulty_router() -> list[Cause]:
    """The router's weights may only be quantised, so this is never more than possible."""
    evidence = "The tokens fit the experts that the engine named, but those are the wrong ones."
    next_step = "Check the router's weights, and its choice of the top experts."
    return [Cause("faulty_router", "possible", evidence, next_step)]


def unverified_drafts(sample: Sample, suspects: Sequence[Suspect]) -> list[Cause]:
    """Such tokens are the head's guesses, and leave the tokens between them exactly right."""
    next_step = "Check the comparison of drafts with the target's tokens. Try speculation off."
    is_draft = _are_drafts(sample)
    if len(is_draft) >= _MIN_TOKENS and np.mean(is_draft) >= 0.7:
        evidence = f"{sum(is_draft)} of {len(is_draft)} wrong tokens are the MTP head's drafts."
        is_likely = binomial_tail(np.array(is_draft), _DRAFT_BY_CHANCE) < _SIGNIFICANT
        found = evidence, next_step, float(np.mean(is_draft))
        return [Cause("unverified_drafts", "likely" if is_likely else "possible", *found)]
    # Sampled drafts cannot be predicted, so there only the pattern is left.
    ratios = np.concatenate([one.ratios[one.onset :] for one in suspects])
    share = np.mean(ratios > 1)
    is_isolated = share < 0.6 and np.mean(ratios > 4) > 0.8 * share
    wrong_logprobs = [one.scored.logprob_fit.margin > one.scored.noise for one in suspects]
    if is_isolated and np.concatenate(wrong_logprobs).sum() >= _MIN_TOKENS:
        evidence = f"{share:.0%} of the later tokens are far off, and those between them are right."
        return [Cause("unverified_drafts", "possible", evidence, next_step)]
    return []


def _are_drafts(sample: Sample) -> list[bool]:
    """For each wrong token in the windows, whether it is a first or a second greedy draft."""
    count = sum(one.wrong_tokens[one.window].sum() for one in sample.suspects)
    if count < _MIN_TOKENS or sample.scorer.most_drafts < 2:
        return []
    found = []
    for suspect in sample.suspects:
        whole = suspect.output
        start = max(suspect.onset - 2, 0)
        prompt = whole.prompt + whole.tokens[:start]
        tail = replace(whole, prompt=prompt, tokens=whole.tokens[start:])
        (matches,) = matching_drafts(sample.scorer, [tail], 2)
        is_new = suspect.wrong_tokens & suspect.scored.ends_new_ngram
        for at in np.flatnonzero(is_new[start : len(whole.tokens)]):
            depths = (depth for depth in (1, 2) if depth <= at)
            found.append(any(matches[at - depth] >= depth for depth in depths))
    return found


def rejected_drafts(suspects: Sequence[Suspect]) -> list[Cause]:
    """A state that is damaged once recovers as it decays. This damages it anew in every step."""
    late = [
        one.ratios[one.window.stop :][one.scored.ends_new_ngram[one.window.stop :]]
        for one in suspects
        if one.scored.has_logprobs
    ]
    ratios = np.concatenate([[], *late])
    if len(ratios) < 4 * _MIN_TOKENS or np.mean(ratios > 1) < 0.4:
        return []
    evidence = (
        f"The outputs start right, and long after they go wrong {np.mean(ratios > 1):.0%} of their "
        "log-probabilities are still off."
    )
    next_step = (
        "Check that the state is rolled back to the last accepted token. Try speculation off."
    )
    return [Cause("rejected_drafts", "possible", evidence, next_step)]
