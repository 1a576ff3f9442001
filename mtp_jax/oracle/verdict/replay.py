"""Decides whose seeds are replayed, and by which engine's recipe.

A recipe that the engine does not follow would convict a correct output. So it must fit the file far
better than chance, and a token that it misses counts only if the output is still in step with it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from mtp_jax.oracle.inputs.outputs import Output, Replay
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.scoring.seeds import PLAIN_VLLM, RECIPES, SPECULATING_VLLM, Recipe, replay_test
from mtp_jax.oracle.verdict.findings import FALSE_ALARM_RATE, Tolerance

_MISS_SHARE = 0.3  # Of chance's misses, under the hypothesis that a recipe is the engine's.
_FITS_THE_FILE = math.log(len(RECIPES) / FALSE_ALARM_RATE)
_IS_IN_STEP = math.log(1000)
# A run of tokens with no miss, in which chance would have had this many, rules out sampled drafts.
_CLEAN_RUN = 60
_OFTEN_REJECTED = 0.3  # Drafts for each token. With fewer, sampled ones could leave such a run.


@dataclass(frozen=True)
class _Trial:
    """One output under one recipe."""

    output: Output
    log_ratios: Float[np.ndarray, " T"]  # Of the recipe's being the engine's, to chance.
    is_miss: Bool[np.ndarray, " T"]  # Even with the logits moved by their tolerance.
    miss_chance: Float[np.ndarray, " T"]

    @staticmethod
    def of(name: str, scored: ScoredOutput, tolerance: Tolerance) -> "_Trial":
        test = replay_test(name, scored.draws, scored.vocab_size)
        near, far = (test(move[:, None]) for move in (scored.noise, tolerance.soft))
        chance = np.maximum(near.chance, 1e-6)
        ratios = np.where(near.is_drawn, (1 - _MISS_SHARE) / chance + _MISS_SHARE, _MISS_SHARE)
        return _Trial(
            scored.output, np.log(ratios[:, 0]), ~far.is_drawn[:, 0], 1 - far.chance[:, 0]
        )

    def tokens_in_step(self, recipe: Recipe) -> int:
        """How many come before the first miss that another seed, or a shifted stream, explains."""
        to_the_end = np.cumsum(self.log_ratios[::-1])[::-1]
        if recipe.is_stream:
            is_in_step = to_the_end > _IS_IN_STEP
        else:
            is_in_step = max(to_the_end.max(), self.log_ratios.cumsum().max()) > _IS_IN_STEP
        return int(np.append(self.is_miss & ~is_in_step, True).argmax())


def with_replays(
    scored: Sequence[ScoredOutput], tolerances: Sequence[Tolerance]
) -> list[ScoredOutput]:
    """The same outputs in order, each with the replay of its seed if there is one to trust."""
    by_engine = defaultdict(list)
    for one, tolerance in zip(scored, tolerances, strict=True):
        if one.output.can_be_replayed:
            by_engine[one.output.engine.name].append((one, tolerance))
    replays = {}
    for engine, group in by_engine.items():
        names = [name for name, recipe in RECIPES.items() if engine in recipe.engines]
        trials = {name: [_Trial.of(name, *pair) for pair in group] for name in names}
        if best := _best_recipe(trials):
            for trial in trials[best]:
                replays[trial.output] = Replay(best, trial.tokens_in_step(RECIPES[best]))
    return [
        replace(one, output=replace(one.output, replay=replays.get(one.output)))
        if one.output.can_be_replayed
        else one
        for one in scored
    ]


def _best_recipe(trials: Mapping[str, Sequence[_Trial]]) -> str | None:
    fitting = [name for name, own in trials.items() if _can_be_trusted(RECIPES[name], own)]
    if {PLAIN_VLLM, SPECULATING_VLLM} <= {*fitting}:
        # Where few drafts are accepted, the plain draw holds for long stretches too.
        has_misses = [_has_a_miss(trials[name]) for name in (PLAIN_VLLM, SPECULATING_VLLM)]
        return SPECULATING_VLLM if has_misses == [True, False] else PLAIN_VLLM
    return max(fitting, key=lambda name: _log_ratio(trials[name]), default=None)


def _can_be_trusted(recipe: Recipe, trials: Sequence[_Trial]) -> bool:
    if _log_ratio(trials) < _FITS_THE_FILE:
        return False
    if not recipe.may_hold_in_part or not _has_a_miss(trials):
        return True
    outputs = [trial.output for trial in trials]
    if all(output.drafts == 0 for output in outputs):
        return True
    rejected = sum((output.drafts or 0) - output.accepted_drafts for output in outputs)
    count = sum(len(output.tokens) for output in outputs)
    if recipe.may_draft_rarely and rejected < _OFTEN_REJECTED * count:
        return False
    distinct = {(x.output.seed, *x.output.tokens): x for x in trials}.values()
    runs = np.concatenate([one.is_miss for one in distinct]).cumsum()
    weights = np.concatenate([one.miss_chance * ~one.is_miss for one in distinct])
    return bool(np.bincount(runs, weights).max() >= _CLEAN_RUN)


def _has_a_miss(trials: Sequence[_Trial]) -> bool:
    return any(trial.is_miss.any() for trial in trials)


def _log_ratio(trials: Sequence[_Trial]) -> float:
    """Outputs that share a seed share their luck, so together they count once."""
    by_seed = defaultdict(list)
    for trial in trials:
        by_seed[trial.output.seed, trial.output.sample_index].append(trial.log_ratios.sum())
    return float(sum(map(np.mean, by_seed.values())))
