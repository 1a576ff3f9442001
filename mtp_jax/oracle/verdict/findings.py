"""The tests for corruption. They find evidence, and `decide` weighs it.

Each output is tested for margins beyond its tolerance, for an unlikely stretch, and for running
past its end. All outputs together are tested for a slight bias, and for slightly large margins.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.request import certain_end_tokens
from mtp_jax.oracle.scoring.evidence import TILTS
from mtp_jax.oracle.scoring.rescore import MIN_TOLERANCE, ScoredOutput
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.stream import TextStream

FALSE_ALARM_RATE = 1e-4
"""The chance that the likelihood tests flag anything in a whole file of correct outputs.

The test of pooled margins has the same chance again.
"""

# A cluster is this many tokens over the soft tolerance, within this span, and this far apart.
_CLUSTER_SIZE = 5
_CLUSTER_SPAN = 64
_CLUSTER_SPACING = 4
_LOOKBACK = 16  # How far before the proof of a fault to look for its first sign.
# Re-tokenising text would not put this many wrong tokens into a span of this length.
_DENSE_COUNT = 12
_DENSE_SPAN = 32
_DOUBT = 0.7  # A log-likelihood ratio. To doubt our own prompt takes far less than to convict.
_Z_SCORE = 4.3  # A standard normal variable exceeds this once in 100,000 times.

MIN_BASELINE_TOKENS = 1000
_SAFETY_FACTOR = 2.5
_WINDOW_RADIUS = 16
_HIGH_QUANTILE = 0.97
# In a mixture of experts, one margin must exceed these multiples of the noise to prove a fault.
_TIMES_LARGEST_NOISE = 2
_TIMES_TYPICAL_NOISE = 30
_MAX_ROUTING_FLOOR = 50  # No choice of experts moves a logit further, however coarse the weights.
# A tolerance is at least these multiples of a baseline's margins.
_TIMES_LARGEST_MARGIN = 1.5
_TIMES_MEAN_MARGIN = 12
_HARD_TIMES_BASELINE = 2  # And for one margin to prove a fault, it is this much more.
_STANDARD_ERRORS = 4  # Added to any mean that is taken from a baseline.

_STRETCH = 64  # Errors within so many tokens may have one cause, such as a change of expert.
_STAKES = np.array([0.2, 0.5, 0.9])  # The parts of the product that are bet on each stretch.
_TIMES_BASELINE_SHARE = 1.5
_MIN_STRETCH = 8
_USUAL_NOISE = 0.2
_MOST_GROWTH = 20
FIRST_TOKENS = 8  # Those that show whether an output starts right.
_EARLY_SHARE = 1 / 4  # An output starts wrong if those are off this often, relative to all tokens.

# An engine may cut its text at a stop string, and still list the other tokens of that step.
_LONGEST_STEP = 16


class Kind(StrEnum):
    TOKEN = auto()  # The sampler would not have allowed a token.
    DRAW = auto()  # The request's seed draws another one.
    LOGPROB = auto()  # A reported log-probability is wrong.
    ROUTING = auto()  # A token went to an expert that the router would not have chosen.
    FLAT = auto()  # The tokens are allowed, but are less likely than sampled ones would be.
    SHARP = auto()  # They are more likely than sampled ones would be.
    MARGINS = auto()  # The margins of all outputs together are larger than rounding explains.
    STOP = auto()  # The output continues past an end token or a stop string.
    LIMIT = auto()  # The output continues past max_tokens.
    GRAMMAR = auto()  # The output breaks its request's constraint.


@dataclass(frozen=True)
class Finding:
    """Evidence of corruption. It is an overrun, which no model excuses, or else a misfit."""

    kind: Kind
    position: int | None  # The index of the first bad token, or None for a pooled test.
    reason: str

    @property
    def is_overrun(self) -> bool:
        return self.kind in (Kind.STOP, Kind.LIMIT, Kind.GRAMMAR)


@dataclass(frozen=True)
class Tolerance:
    """The limits for one output."""

    soft: Float[np.ndarray, " T"]  # Several larger margins close together prove corruption.
    hard: Float[np.ndarray, " T"]  # A single larger margin proves it.
    # What each token of a correct engine may add to each log-likelihood ratio, on average.
    drift: Float[np.ndarray, " tilts"]


@dataclass(frozen=True, eq=False)
class Fit:
    """What the tests found in one output."""

    scored: ScoredOutput
    tolerance: Tolerance
    finding: Finding | None  # The earliest.
    may_be_our_tokenising: bool = False  # Whether re-tokenising the text could cause the finding.

    @property
    def is_faulty(self) -> bool:
        return self.finding is not None and not self.may_be_our_tokenising


@dataclass(frozen=True)
class PooledFit:
    """What a test found in all outputs together."""

    finding: Finding


@dataclass(frozen=True)
class Fits:
    """What the tests found in a file."""

    outputs: Sequence[Output]
    each: Sequence[Fit]  # For each of the outputs that can be scored.
    pooled: Finding | None
    doubts_prompts: bool  # Whether outputs fit badly where we had to make the prompt ourselves.

    @property
    def scored(self) -> list[ScoredOutput]:
        return [fit.scored for fit in self.each]

    @property
    def misfits(self) -> dict[Fit, Finding]:
        """The outputs that do not fit the model."""
        found = {fit: fit.finding for fit in self.each if fit.finding and fit.is_faulty}
        return {fit: finding for fit, finding in found.items() if not finding.is_overrun}

    @property
    def suspects(self) -> list[ScoredOutput]:
        """Those outputs, or all if the misfit is only pooled."""
        return [fit.scored for fit in self.misfits] or self.scored

    @property
    def has_misfit(self) -> bool:
        return bool(self.misfits or self.pooled or self.doubts_prompts)


def run_tests(
    outputs: Sequence[Output],
    scored: Sequence[ScoredOutput],
    baseline: Sequence[ScoredOutput],
    frontend: Frontend,
    is_moe: bool,
) -> Fits:
    """`scored` has an entry for each of the `outputs` that can be scored."""
    limits = tolerances(scored, baseline, is_moe)
    each = [_fit(*pair, frontend, len(scored)) for pair in zip(scored, limits, strict=True)]
    pooled = find_pooled_bias(scored, limits) or excess_of(scored, baseline).finding
    unconfirmed = [one for one in scored if not one.output.prompt_confirmed]
    doubts = excess_of(unconfirmed, baseline).log_ratio > _DOUBT and starts_wrong(unconfirmed)
    return Fits(outputs, each, pooled, doubts)


def _fit(scored: ScoredOutput, tolerance: Tolerance, frontend: Frontend, num_outputs: int) -> Fit:
    # A window starts only roughly where a fault does, so an excess margin locates it better.
    misfit = find_excess_margin(scored, tolerance)
    misfit = (
        misfit or find_misrouting(scored) or find_unlikely_window(scored, tolerance, num_outputs)
    )
    if misfit and scored.output.retokenised:
        densest = np.convolve(scored.margin > tolerance.soft, np.ones(_DENSE_SPAN)).max()
        if densest < _DENSE_COUNT:
            return Fit(scored, tolerance, misfit, may_be_our_tokenising=True)
    findings = [*filter(None, [misfit]), *find_overruns(scored.output, frontend)]
    # Where two are at one token, a broken constraint says more.
    first = min(findings, key=lambda x: (x.position or 0, x.kind != Kind.GRAMMAR), default=None)
    return Fit(scored, tolerance, first)


def find_excess_margin(scored: ScoredOutput, tolerance: Tolerance) -> Finding | None:
    """Look for one token over the hard tolerance, or for a cluster over the soft tolerance."""
    suspects = np.flatnonzero(scored.margin > tolerance.soft)
    proofs = np.flatnonzero(scored.margin > tolerance.hard).tolist()
    proofs += _cluster_starts(suspects[scored.ends_new_ngram[suspects]])
    if not proofs:
        return None
    position = int(suspects[suspects > min(proofs) - _LOOKBACK][0])

    token_margin = scored.evidence.token_margin[position]
    if token_margin > tolerance.soft[position]:
        kind = Kind.TOKEN
        allowed = "the top token's" if scored.output.greedy else "what the sampler would keep"
        fault = f"Its logit is {token_margin:.3g} below {allowed}"
    elif scored.token_margin[position] > tolerance.soft[position]:
        kind = Kind.DRAW
        fault = (
            f"The logits must move by {scored.token_margin[position]:.3g} for its seed to draw it"
        )
    else:
        kind = Kind.LOGPROB
        fit = scored.logprob_fit
        reported = (scored.output.logprobs or [])[position]
        fault = (
            f"Its {fit.convention} log-probability is {reported:.4g} and should be "
            f"{fit.expected[position]:.4g}, which is {fit.margin[position]:.3g} off in logits"
        )
    reason = (
        f"{fault}, and rounding explains at most {tolerance.soft[position]:.3g}. "
        f"Rounding cannot explain {len(suspects)} of the {len(scored.margin)} tokens."
    )
    return Finding(kind, position, reason)


def find_misrouting(scored: ScoredOutput) -> Finding | None:
    if scored.misrouting is None or not (wrong := np.flatnonzero(scored.misrouting > 1)).size:
        return None
    position = int(wrong[0])
    subject = "The token before it" if position else "A token of the prompt"
    reason = (
        f"{subject} went to an expert whose router logit falls short by "
        f"{scored.misrouting[position]:.3g} times what rounding explains."
    )
    return Finding(Kind.ROUTING, position, reason)


def find_unlikely_window(
    scored: ScoredOutput, tolerance: Tolerance, num_outputs: int
) -> Finding | None:
    """Look for a stretch of a sampled output that fits a tilted distribution better than ours.

    Every window is tested, so that a late fault is not diluted by the correct tokens before it. By
    Ville's inequality, a correct engine's running product of likelihood ratios ever reaches x with
    a probability of at most 1 / x. The threshold allows for every start, tilt and output tested.
    """
    if scored.output.greedy:
        return None
    log_ratios = _log_ratios(scored, tolerance)
    totals = np.cumsum(np.pad(log_ratios, ((1, 0), (0, 0))), axis=0)
    best_windows = totals - np.minimum.accumulate(totals)
    if best_windows.max() > _threshold(num_outputs * len(scored.margin)):
        end, tilt = np.unravel_index(best_windows.argmax(), best_windows.shape)
        start = int(totals[:end, tilt].argmin())
        subject = f"Tokens {start} to {end - 1}"
        return _likelihood_finding(start, subject, TILTS[tilt], float(best_windows.max()))
    return None


def find_pooled_bias(
    outputs: Sequence[ScoredOutput], tolerances: Sequence[Tolerance]
) -> Finding | None:
    """Look for a bias that is too slight to show in any one output.

    Outputs that share a seed are lucky or unlucky at the same positions, so they are not
    independent. The bias must therefore also stand out from the variation between positions.
    """
    longest = max((len(scored.margin) for scored in outputs), default=0)
    totals = np.zeros(len(TILTS))
    excess_by_position = np.zeros((longest, len(TILTS)))
    for scored, tolerance in zip(outputs, tolerances, strict=True):
        if not scored.output.greedy and not scored.output.retokenised:
            log_ratios = _log_ratios(scored, tolerance)
            totals += log_ratios.sum(0)
            excess_by_position[: len(log_ratios)] += np.expm1(log_ratios)
    stands_out = excess_by_position.sum(0) > _Z_SCORE * np.linalg.norm(excess_by_position, axis=0)
    totals *= stands_out
    if totals.max() <= _threshold(1):
        return None
    subject = "Taken together, the sampled tokens"
    return _likelihood_finding(None, subject, TILTS[totals.argmax()], float(totals.max()))


def _cluster_starts(suspects: Int[np.ndarray, " suspects"]) -> list[int]:
    """Return where each cluster starts. Neighbours count once, since one error can move several."""
    spaced: list[int] = []
    for position in suspects.tolist():
        if not spaced or position >= spaced[-1] + _CLUSTER_SPACING:
            spaced.append(position)
    spans = zip(spaced, spaced[_CLUSTER_SIZE - 1 :], strict=False)
    return [first for first, last in spans if last - first < _CLUSTER_SPAN]


def _log_ratios(scored: ScoredOutput, tolerance: Tolerance) -> Float[np.ndarray, "T tilts"]:
    return np.asarray(scored.evidence.log_ratios, float) - tolerance.drift


def _threshold(num_tests: int) -> float:
    """The window test and the pooled test each get half of the false-alarm rate."""
    return math.log(2 * num_tests * len(TILTS) / FALSE_ALARM_RATE)


def _likelihood_finding(
    position: int | None, subject: str, tilt: float, log_ratio: float
) -> Finding:
    kind = Kind.FLAT if tilt > 0 else Kind.SHARP
    direction = "less" if tilt > 0 else "more"
    reason = (
        f"{subject} are {direction} likely than correctly sampled tokens would be, "
        f"with a likelihood ratio of 10^{log_ratio / math.log(10):.0f}."
    )
    return Finding(kind, position, reason)


def tolerances(
    outputs: Sequence[ScoredOutput], baseline: Sequence[ScoredOutput], is_moe: bool
) -> list[Tolerance]:
    """Return the limits for each output.

    Two simulated runs measure the noise at a token only roughly. So the noise at nearby tokens, and
    the typical noise of all the outputs, each set a floor under a token's tolerance.
    """
    if not outputs:
        return []
    plain_noise = np.concatenate([scored.evidence.noise[:, 0] for scored in outputs])
    typical, high = np.quantile(plain_noise, [0.5, _HIGH_QUANTILE])
    baseline_floor = _baseline_floor(baseline)
    drift = _baseline_drift(baseline)
    floor = max(MIN_TOLERANCE, baseline_floor, _SAFETY_FACTOR * typical, _SAFETY_FACTOR / 2 * high)

    result = []
    for scored in outputs:
        noise = scored.evidence.noise.max(1)
        padded = np.pad(noise, _WINDOW_RADIUS, "symmetric")
        nearby = np.median(sliding_window_view(padded, 2 * _WINDOW_RADIUS + 1), 1)
        soft = np.maximum(_SAFETY_FACTOR * np.maximum(noise, nearby), floor)
        # Rare margins are larger than those: near-ties between experts compound in more ways than
        # were simulated, and a short baseline shows little of its own tail.
        routing_floor = max(_TIMES_LARGEST_NOISE * noise.max(), _TIMES_TYPICAL_NOISE * typical)
        is_guessed = is_moe and not scored.output.is_wholly_routed
        routing_floor = min(routing_floor, _MAX_ROUTING_FLOOR) if is_guessed else 0
        hard = np.maximum(soft, max(routing_floor, _HARD_TIMES_BASELINE * baseline_floor))
        result.append(Tolerance(soft, hard, drift))
    return result


def _baseline_floor(baseline: Sequence[ScoredOutput]) -> float:
    """Return a margin that is safely above those of the engine's outputs without speculation."""
    if not baseline:
        return 0
    margins = np.concatenate([scored.margin for scored in baseline])
    positive = margins[margins > 0]
    if not positive.size:
        return 0
    return max(_TIMES_LARGEST_MARGIN * positive.max(), _TIMES_MEAN_MARGIN * positive.mean())


def _baseline_drift(baseline: Sequence[ScoredOutput]) -> Float[np.ndarray, " tilts"]:
    """Return the log of an upper confidence bound on the baseline's mean likelihood ratios."""
    log_ratios = [scored.evidence.log_ratios for scored in baseline if not scored.output.greedy]
    if not log_ratios:
        return np.zeros(len(TILTS))
    ratios = np.exp(np.concatenate(log_ratios).astype(float))
    bound = ratios.mean(0) + _STANDARD_ERRORS * ratios.std(0) / np.sqrt(len(ratios))
    return np.log(np.maximum(bound, 1))


class Level(NamedTuple):
    of_logprobs: bool  # Otherwise it is of the tokens themselves.
    multiple: float  # Of a token's noise.
    allowed: float  # The most that a correct engine exceeds it, as a share of its tokens.


# docs/detection.md gives the shares that correct engines show, which are far below these.
LEVELS = Level(True, 1, 0.10), Level(True, 2, 0.04), Level(True, 4, 0.02), Level(False, 1, 0.002)
_PROOF = math.log(len(LEVELS) * len(_STAKES) / FALSE_ALARM_RATE)


class Excess(NamedTuple):
    """The strongest evidence at any level."""

    log_ratio: float
    level: Level
    share: float

    @property
    def finding(self) -> Finding | None:
        if self.log_ratio <= _PROOF:
            return None
        subject = "log-probabilities" if self.level.of_logprobs else "tokens"
        reason = (
            f"Taken together, the {subject} are further off than rounding explains: "
            f"{self.share:.1%} of them exceed {self.level.multiple:g} times their noise, and a "
            f"correct engine stays under {self.level.allowed:.1%}."
        )
        return Finding(Kind.MARGINS, None, reason)


def excess_of(outputs: Sequence[ScoredOutput], baseline: Sequence[ScoredOutput]) -> Excess:
    """Test whether the margins are, all together, larger than the simulated rounding predicts.

    This finds a fault that is everywhere and slight, such as a misread config. Each stretch of an
    output is one observation: the share of its tokens whose margins exceed a multiple of their
    noise. Betting against the most that a correct engine shows on average gives a product whose
    mean is at most 1.
    """
    found = [Excess(0, LEVELS[0], 0)]
    for level in LEVELS:
        usual = _shares(baseline, level)
        allowed = level.allowed
        if outputs and not level.of_logprobs:  # The more noise there is, the more ties are near.
            noises = [x.noise if x.stated_noise is None else x.stated_noise for x in outputs]
            typical = np.median(np.concatenate(noises))
            allowed *= float(np.clip(typical / _USUAL_NOISE, 1, _MOST_GROWTH))
        if usual.size:
            allowed += (
                _TIMES_BASELINE_SHARE * usual.mean()
                + _STANDARD_ERRORS * usual.std() / math.sqrt(usual.size)
            )
        shares = _shares(outputs, level)
        if shares.size and allowed < 1:
            log_ratios = np.log1p(np.outer(shares / allowed - 1, _STAKES)).sum(0)
            found.append(Excess(log_ratios.max(), level._replace(allowed=allowed), shares.mean()))
    return max(found, key=lambda excess: excess.log_ratio)


def starts_wrong(outputs: Sequence[ScoredOutput]) -> bool:
    """Whether the outputs' first tokens are off about as often as their later ones, or more."""
    is_off = [scored.margin > scored.noise for scored in outputs]
    early = np.concatenate([flags[:FIRST_TOKENS] for flags in is_off])
    return bool(early.any() and early.mean() >= np.concatenate(is_off).mean() * _EARLY_SHARE)


def _shares(outputs: Sequence[ScoredOutput], level: Level) -> Float[np.ndarray, " stretches"]:
    """Outputs that repeat one another repeat their errors too, so each stretch counts once."""
    return np.array(list(dict(_stretches(outputs, level)).values()))


def _stretches(outputs: Sequence[ScoredOutput], level: Level) -> Iterator[tuple[int, float]]:
    for scored in outputs:
        output = scored.output
        if output.retokenised or (level.of_logprobs and not scored.has_logprobs):
            continue
        margin = scored.logprob_fit.margin if level.of_logprobs else scored.token_margin
        exceeds = margin > level.multiple * scored.noise
        counts = scored.ends_new_ngram
        if level.of_logprobs:
            counts = counts & ~np.isnan(np.array(output.logprobs, float))
        text = hash(tuple(output.prompt))
        for start in range(0, len(exceeds), _STRETCH):
            own = slice(start, start + _STRETCH)
            text = hash((text, *output.tokens[own]))
            # A stretch with few tokens that count says little, so it is made up with correct ones.
            if counts[own].any():
                yield text, exceeds[own][counts[own]].sum() / max(counts[own].sum(), _MIN_STRETCH)


def find_overruns(output: Output, frontend: Frontend) -> Iterator[Finding]:
    """Yield a finding for each rule that the output outruns, at the first surplus token."""
    params = output.params
    tokens = output.tokens
    if output.departure is not None:
        reason = "The request's constraint does not allow this token."
        yield Finding(Kind.GRAMMAR, output.departure, reason)

    limit = params.max_tokens
    if limit is not None and len(tokens) > limit and not output.retokenised:
        reason = f"The output has {len(tokens)} tokens, more than max_tokens={limit}."
        yield Finding(Kind.LIMIT, limit, reason)

    ignores_them = params.ignore_eos and output.rules.ignores_stop_tokens
    end_tokens = set(() if ignores_them else params.stop_token_ids or ())
    if not params.ignore_eos:
        end_tokens |= certain_end_tokens(output.engine, frontend)
    for count, token in enumerate(tokens[:-1], 1):
        if token in end_tokens:
            reason = f"The output continues past the end token {token}."
            if token in frontend.end_tokens:
                reason += " If the request allowed that, pass --ignore-eos."
            yield Finding(Kind.STOP, count, reason)
            break

    if params.stop:
        tokenizer = frontend.need_tokenizer("a stop string")
        stream = TextStream(tokenizer, params.stop, keep_stop=True, skip_special=True)
        for count, token in enumerate(tokens[:-_LONGEST_STEP], 1):
            stream.add(token, may_stop=count > params.min_tokens)
            if stream.stop:
                reason = f"The output continues past the stop string {stream.stop!r}."
                yield Finding(Kind.STOP, count, reason)
                break
