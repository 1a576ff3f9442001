"""Faults that are recognised by the pattern of the misfit, since they cannot be replayed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mtp_jax.oracle.diagnosis.sample import Sample, Suspect
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.verdict.cause import Cause

_RUN = 4
_MIN_TOKENS = 6


def nan_logits(suspects: Sequence[Suspect]) -> list[Cause]:
    """The largest of a row of NaN is taken to be its first entry."""
    count = sum(one.output.tokens[one.onset :][:_RUN] == [0] * _RUN for one in suspects)
    if 2 * count <= len(suspects):
        return []
    evidence = f"{count} of {len(suspects)} failures begin with a run of token 0."
    next_step = "Look for NaN in the state or the KV cache. vLLM has VLLM_COMPUTE_NANS_IN_LOGITS=1."
    return [Cause("nan_logits", "likely", evidence, next_step, count / len(suspects))]


def unverified_drafts(sample: Sample, suspects: Sequence[Suspect]) -> list[Cause]:
    """Such tokens are the head's guesses, and leave the tokens between them exactly right."""
    next_step = "Check the comparison of drafts with the target's tokens. Try speculation off."
    is_draft = _are_drafts(sample)
    if len(is_draft) >= _MIN_TOKENS and np.mean(is_draft) >= 0.7:
        evidence = f"{sum(is_draft)} of {len(is_draft)} wrong tokens are the MTP head's drafts."
        return [Cause("unverified_drafts", "likely", evidence, next_step, float(np.mean(is_draft)))]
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
        for at in np.flatnonzero(suspect.wrong_tokens[start : len(whole.tokens)]):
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
