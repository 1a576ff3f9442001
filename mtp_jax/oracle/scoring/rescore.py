"""Runs outputs through our prefill, once in float32 and once under each simulated rounding.

A token's *margin* is how far the float32 logits would have to move for the sampler to allow that
token, or to give the log-probability that the engine reported. It is 0 where the engine agrees.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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
from mtp_jax.oracle.scoring.candidates import Draws
from mtp_jax.oracle.scoring.evidence import (
    EngineSampler,
    Evidence,
    block_evidence,
    forgotten_tokens,
    penalised_tokens,
)
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.scoring.rounding import Rounding, finest_rounding, rounded_prefill, roundings
from mtp_jax.oracle.scoring.routing import misrouting, routes_of
from mtp_jax.oracle.scoring.seeds import margins, replay_test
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
    vocab_size: int = 0
    # If the engine gave its routes: each token's worst, as a multiple of what rounding explains.
    misrouting: Float[np.ndarray, " T"] | None = None
    # The noise of the stated precision, if that of coarser weights has replaced it in the evidence.
    stated_noise: Float[np.ndarray, " T"] | None = None

    @cached_property
    def draws(self) -> Draws:
        assert self.evidence.candidates is not None
        return Draws(self.output, self.evidence.candidates)

    @cached_property
    def token_margin(self) -> Float[np.ndarray, " T"]:
        """How far the logits must move for the sampler to allow each token, and to draw it."""
        margin = np.asarray(self.evidence.token_margin)
        if not (replay := self.output.replay):
            return margin
        replayed = margins(replay_test(replay.recipe, self.draws, self.vocab_size), len(margin))
        counts = (np.arange(len(margin)) < replay.tokens) & self.evidence.is_judged
        return np.maximum(margin, replayed * counts)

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
        return np.maximum(self.token_margin, self.logprob_fit.margin)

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
    scorer: Scorer,
    outputs: Sequence[Output],
    precision: Precision,
    advance: Callable[[int], None] | None = None,
) -> Iterator[ScoredOutput]:
    """Score each output, every one of which must have a token. `advance` counts up to `work`."""
    simulated = roundings(precision)
    for group in groups(scorer, outputs):
        is_routed = any(output.routes is not None for output in group.values())
        ways = [finest_rounding() if is_routed else None, *simulated]
        prefills = [_RoundedRun(scorer, group, way) if way else None for way in ways]
        runs = [hidden_states(scorer, group, prefill, advance) for prefill in prefills]
        for (sequence, output), *hidden in zip(group.items(), *runs, strict=True):
            evidence = output_evidence(scorer, output, np.stack(hidden), simulated[0], advance)
            routing = None
            if output.routes is not None:
                shortfalls = np.stack([run.shortfalls(sequence) for run in prefills if run])
                routing = misrouting(shortfalls, len(output.prompt))
            vocab = scorer.frontend.vocab_size
            yield ScoredOutput(output, evidence, precision.stored_error, vocab, routing)


def work(outputs: Sequence[Output]) -> int:
    """Each token is run three times, and each of an output's gets its logits."""
    return sum(3 * (output.length - 1) + len(output.tokens) for output in outputs)


def groups(scorer: Scorer, outputs: Sequence[Output]) -> Iterator[Group]:
    """Divide outputs into groups, in order. An output's last token predicts nothing we need."""
    remaining = iter(outputs)
    for sequences in scorer.groups(output.prompt + output.tokens[:-1] for output in outputs):
        yield dict(zip(sequences, islice(remaining, len(sequences)), strict=True))


def hidden_states(
    scorer: Scorer,
    group: Group,
    prefill: scoring.Prefill | None = None,
    advance: Callable[[int], None] | None = None,
) -> list[Float32[np.ndarray, "_ H"]]:
    """For each output, return the hidden states that predict its tokens."""
    last_prompt_positions = [len(output.prompt) - 1 for output in group.values()]
    return scorer.hidden_states(list(group), last_prompt_positions, prefill, advance)


class _RoundedRun:
    """A `scoring.Prefill` that rounds, and follows the outputs' routes if they have any."""

    def __init__(self, scorer: Scorer, group: Group, rounding: Rounding) -> None:
        self._scorer, self._group, self._rounding = scorer, group, rounding
        self._shortfalls: dict[scoring.Sequence, list[np.ndarray]] = defaultdict(list)

    def __call__(self, blocks: scoring.Blocks, batch: PrefillBatch) -> Float32[Array, "N L H"]:
        group, size = self._group, len(batch.tokens)
        prompt_lengths = np.zeros(size, np.int32)
        prompt_lengths[: len(blocks)] = [len(group[sequence].prompt) for sequence, _ in blocks]
        routes = routes_of(self._scorer.setup.config, group, blocks, size)
        hidden, shortfalls = self._scorer.run(
            rounded_prefill, batch, self._rounding, prompt_lengths, routes
        )
        if shortfalls is not None:
            for (sequence, _), block in zip(blocks, jax.device_get(shortfalls), strict=False):
                self._shortfalls[sequence].append(block)
        return hidden

    def shortfalls(self, sequence: scoring.Sequence) -> Float32[np.ndarray, "positions mixtures"]:
        return np.concatenate(self._shortfalls[sequence])[: len(sequence.prompt)]


def output_evidence(
    scorer: Scorer,
    output: Output,
    hidden: Float32[np.ndarray, "runs T H"],
    rounding: Rounding,
    advance: Callable[[int], None] | None = None,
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
        count = min(num_tokens - start, BLOCK)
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
            np.int32(count),
        )
        blocks.append(jax.device_get(evidence))
        if advance:
            advance(count)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:num_tokens], *blocks)


def _masks(output: Output, vocab_size: int) -> Iterator[UInt32[np.ndarray, "L 2 words"]]:
    """For each block, the tokens that its positions certainly allow, and those that they may."""
    if output.constraint is None:
        yield from repeat(np.full((BLOCK, 2, mask_words(vocab_size)), 2**32 - 1, np.uint32))
        return
    positions = output.constraint.positions(output.tokens)
    while True:
        yield np.array([(one.certain, one.possible) for one in islice(positions, BLOCK)])
