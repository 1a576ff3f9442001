"""Runs outputs through our prefill, once in float32 and once under each simulated rounding.

A token's *margin* is how far the float32 logits would have to move for the sampler to allow that
token, or to give the log-probability that the engine reported. It is 0 where the engine agrees.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, repeat

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Float32, UInt32

from mtp_jax.engine import scoring
from mtp_jax.engine.custom_programs import PrefillBatch
from mtp_jax.engine.scoring import Scorer
from mtp_jax.limits import BLOCK
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.evidence import (
    EngineSampler,
    Evidence,
    block_evidence,
    forgotten_tokens,
    penalised_tokens,
)
from mtp_jax.oracle.scoring.rounding import Precision, Rounding, rounded_prefill, roundings
from mtp_jax.sampling.masks import mask_words

MIN_TOLERANCE = 2e-3  # A smaller margin is ignored at every precision.
_NGRAM = 4
# A convention that allows a range of values must fit much better than the others to count.
_RANGE_FACTOR = 4
_RANGE_HANDICAP = 0.1
_MIN_LOGPROB = -1000.0  # vLLM reports minus infinity as -9999.
_IMPOSSIBLE_MARGIN = 1000.0  # The margin of a log-probability above 0.
_LOG_SOFTMAX_ERROR = 2e-5  # The absolute error of a log-probability in float32, even near 0.

Group = dict[scoring.Sequence, Output]
"""Outputs that fit in the scorer together, each under the sequence that holds its tokens."""


@dataclass(frozen=True)
class LogprobFit:
    """How well the engine's log-probabilities agree with ours under one convention."""

    convention: str  # "raw", "temperature-scaled", "masked" or "processed".
    expected: Float[np.ndarray, " T"]  # Our log-probabilities under that convention.
    margin: Float[np.ndarray, " T"]  # How far the logits must move to give the engine's.

    @property
    def is_a_range(self) -> bool:
        """Whether the convention allows a range of values, and `expected` is only the lowest."""
        return self.convention in ("masked", "processed")

    @property
    def misfit(self) -> float:
        """The total disagreement, in which no single token counts for more than 1."""
        total = np.sqrt(np.minimum(self.margin, 1)).sum()
        return _RANGE_FACTOR * total + _RANGE_HANDICAP if self.is_a_range else total


@dataclass(frozen=True, eq=False)
class ScoredOutput:
    output: Output
    evidence: Evidence
    logprob_rtol: float  # The relative error of a log-probability stored in the engine's dtype.

    @cached_property
    def logprob_fit(self) -> LogprobFit:
        """The best fit among the conventions, since engines do not say which one they use."""
        evidence = self.evidence
        output = self.output
        raw = np.asarray(evidence.raw_logprob)
        if output.logprobs is None:
            return LogprobFit("raw", raw, np.zeros(len(output.tokens)))
        temperature = 1 if output.greedy else output.params.temperature
        scaled = np.asarray(evidence.scaled_logprob)
        low, high = np.asarray(evidence.processed_logprob_bounds).T
        highest_raw = raw + np.asarray(evidence.summing_gain)
        fits = [
            LogprobFit("raw", raw, self._distance(raw, highest_raw)),
            LogprobFit("temperature-scaled", scaled, self._distance(scaled, scaled) * temperature),
            LogprobFit("processed", low, self._distance(low, high) * temperature),
        ]
        if output.constraint:  # vLLM and SGLang mask the logits before they report them.
            raw_gain, scaled_gain = np.asarray(evidence.masking_gain).T
            fits += [
                LogprobFit("masked", raw, self._distance(raw, highest_raw + raw_gain)),
                LogprobFit(
                    "masked", scaled, self._distance(scaled, scaled + scaled_gain) * temperature
                ),
            ]
        return min(fits, key=lambda fit: fit.misfit)

    @cached_property
    def margin(self) -> Float[np.ndarray, " T"]:
        """For each token, the larger of its own margin and that of its log-probability."""
        return np.maximum(self.evidence.token_margin, self.logprob_fit.margin)

    @cached_property
    def noise(self) -> Float[np.ndarray, " T"]:
        """For each token, the most that simulated rounding moved the logits."""
        return np.maximum(np.asarray(self.evidence.noise).max(1), MIN_TOLERANCE)

    @property
    def has_logprobs(self) -> bool:
        return self.output.logprobs is not None and not np.isnan(self.output.logprobs).all()

    @cached_property
    def ends_new_ngram(self) -> Bool[np.ndarray, " T"]:
        """Whether each token ends an n-gram that has not occurred before.

        An output that loops also repeats its rounding errors, so repeats are no new evidence.
        """
        tokens = self.output.tokens
        seen = set()
        is_new = []
        for end in range(1, len(tokens) + 1):
            ngram = tuple(tokens[max(end - _NGRAM, 0) : end])
            is_new.append(ngram not in seen)
            seen.add(ngram)
        return np.array(is_new)

    def _distance(
        self, low: Float[np.ndarray, " T"], high: Float[np.ndarray, " T"]
    ) -> Float[np.ndarray, " T"]:
        """Return how far each reported log-probability lies outside the range `low` to `high`.

        The distance is in log-odds, which follow the logits even where a token is nearly certain.
        """
        reported = np.array(self.output.logprobs, float)
        is_given = ~np.isnan(reported)
        reported = np.clip(np.nan_to_num(reported), _MIN_LOGPROB, 1)
        slack = _LOG_SOFTMAX_ERROR + self.logprob_rtol * np.abs(reported)
        over = log_odds(reported - slack) - log_odds(high)
        under = log_odds(low) - log_odds(reported + slack)
        impossible = np.where(reported > slack, _IMPOSSIBLE_MARGIN, 0)
        return np.maximum(np.maximum(over, under), impossible) * is_given


def log_odds(logprob: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    logprob = np.clip(logprob.astype(float), _MIN_LOGPROB, -1e-9)
    return logprob - np.log(-np.expm1(logprob))


def rescore(
    scorer: Scorer, outputs: Sequence[Output], precision: Precision
) -> Iterator[ScoredOutput]:
    """Score each output, every one of which must have a token."""
    simulated = roundings(precision)
    for group in groups(scorer, outputs):
        runs = [hidden_states(scorer, group)]
        for rounding in simulated:
            prefill = partial(_run_rounded, scorer, group, rounding)
            runs.append(hidden_states(scorer, group, prefill))
        for output, *hidden in zip(group.values(), *runs, strict=True):
            evidence = output_evidence(scorer, output, np.stack(hidden), simulated[0])
            yield ScoredOutput(output, evidence, precision.stored_error)


def groups(scorer: Scorer, outputs: Sequence[Output]) -> Iterator[Group]:
    """Divide outputs into groups, in order. An output's last token predicts nothing we need."""
    remaining = iter(outputs)
    for sequences in scorer.groups(output.prompt + output.tokens[:-1] for output in outputs):
        yield dict(zip(sequences, islice(remaining, len(sequences)), strict=True))


def hidden_states(
    scorer: Scorer, group: Group, prefill: scoring.Prefill | None = None
) -> list[Float32[np.ndarray, "_ H"]]:
    """For each output, return the hidden states that predict its tokens."""
    last_prompt_positions = [len(output.prompt) - 1 for output in group.values()]
    return scorer.hidden_states(list(group), last_prompt_positions, prefill)


def _run_rounded(
    scorer: Scorer, group: Group, rounding: Rounding, blocks: scoring.Blocks, batch: PrefillBatch
) -> Float32[Array, "N L H"]:
    prompt_lengths = np.zeros(len(batch.tokens), np.int32)
    prompt_lengths[: len(blocks)] = [len(group[sequence].prompt) for sequence, _ in blocks]
    return scorer.run(rounded_prefill, batch, rounding, prompt_lengths)


def output_evidence(
    scorer: Scorer, output: Output, hidden: Float32[np.ndarray, "runs T H"], rounding: Rounding
) -> Evidence:
    """Compute the evidence a block at a time. `rounding` applies to the simulated runs' logits."""
    vocab_size = scorer.frontend.vocab_size
    theirs = EngineSampler.of(output, scorer.frontend)
    num_tokens = len(output.tokens)
    padding = -num_tokens % BLOCK
    tokens = np.pad(np.array(output.tokens, np.int32), (0, padding))
    forgotten = np.pad(forgotten_tokens(output), (0, padding))
    hidden = np.pad(hidden, ((0, 0), (0, padding), (0, 0)))
    masks = _masks(output, vocab_size)
    blocks = []
    for start in range(0, num_tokens, BLOCK):
        counted = np.array(penalised_tokens(output, start), np.int32)
        counts = np.bincount(counted, minlength=vocab_size).astype(np.int32)
        positions = np.arange(BLOCK, dtype=np.int32) + len(output.prompt) + start
        evidence = block_evidence(
            scorer.setup,
            scorer.weights,
            hidden[:, start : start + BLOCK],
            rounding,
            theirs.replace(sampler=theirs.sampler.replace(counts=counts)),
            tokens[start : start + BLOCK],
            forgotten[start : start + BLOCK],
            positions,
            next(masks),
        )
        blocks.append(jax.device_get(evidence))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:num_tokens], *blocks)


def _masks(output: Output, vocab_size: int) -> Iterator[UInt32[np.ndarray, "L 2 words"]]:
    """For each block, the tokens that its positions certainly allow, and those that they may."""
    if output.constraint is None:
        yield from repeat(np.full((BLOCK, 2, mask_words(vocab_size)), 2**32 - 1, np.uint32))
        return
    positions = output.constraint.positions(output.tokens)
    while True:
        yield np.array([(one.certain, one.possible) for one in islice(positions, BLOCK)])
