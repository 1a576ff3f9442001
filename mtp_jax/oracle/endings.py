"""Checks how an output ends: whether it runs past a stop or its limit, and whether it loops."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mtp_jax.oracle.conventions import certain_end_tokens
from mtp_jax.oracle.findings import Finding
from mtp_jax.oracle.output import Output
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.stream import TextStream

# An engine may cut its text at a stop string, and still list the other tokens of that step.
_LONGEST_STEP = 16
_MAX_PERIOD = 1024
_MIN_REPEATS = 3
_MIN_LOOP_TOKENS = 24


@dataclass(frozen=True)
class Loop:
    start: int
    period: int


def find_overruns(output: Output, frontend: Frontend) -> Iterator[Finding]:
    """Yield a finding for each rule that the output outruns, at the first surplus token."""
    params = output.params
    tokens = output.tokens
    if output.departure is not None:
        reason = "The request's constraint does not allow this token."
        yield Finding("grammar", output.departure, reason)

    limit = params.max_tokens
    if limit is not None and len(tokens) > limit and not output.retokenised:
        reason = f"The output has {len(tokens)} tokens, more than max_tokens={limit}."
        yield Finding("limit", limit, reason)

    ignores_them = params.ignore_eos and output.rules.ignores_stop_tokens
    end_tokens = set(() if ignores_them else params.stop_token_ids or ())
    if not params.ignore_eos:
        end_tokens |= certain_end_tokens(output.engine, frontend)
    for count, token in enumerate(tokens[:-1], 1):
        if token in end_tokens:
            reason = f"The output continues past the end token {token}."
            if token in frontend.end_tokens:
                reason += " If the request allowed that, pass --ignore-eos."
            yield Finding("stop", count, reason)
            break

    if params.stop:
        tokenizer = frontend.need_tokenizer("a stop string")
        stream = TextStream(tokenizer, params.stop, keep_stop=True, skip_special=True)
        for count, token in enumerate(tokens[:-_LONGEST_STEP], 1):
            stream.add(token, may_stop=count > params.min_tokens)
            if stream.stop:
                reason = f"The output continues past the stop string {stream.stop!r}."
                yield Finding("stop", count, reason)
                break


def doubtful_ending(output: Output, frontend: Frontend) -> str | None:
    """For an output with no overrun, say so if some engines would have ended it earlier."""
    passed = output.engine.end_tokens(frontend).intersection(output.tokens[:-1])
    if output.params.ignore_eos or not passed:
        return None
    return (
        f"The output continues past the token {min(passed)}, at which only some engines stop. "
        "Name the engine with --engine."
    )


def final_loop(tokens: list[int]) -> Loop | None:
    """Return the longest suffix that repeats one stretch of tokens, if there is such a suffix."""
    backwards = np.array(tokens[::-1])
    loops = []
    for period in range(1, min(len(tokens) // _MIN_REPEATS, _MAX_PERIOD) + 1):
        repeats = backwards[period:] == backwards[:-period]
        length = period + int(np.append(repeats, False).argmin())
        if length >= max(_MIN_REPEATS * period, _MIN_LOOP_TOKENS):
            loops.append(Loop(len(tokens) - length, period))
    return min(loops, key=lambda loop: loop.start, default=None)
