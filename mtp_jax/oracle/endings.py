"""How an output ends: past a stop, past its limit, or in a loop."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mtp_jax.oracle.findings import Finding
from mtp_jax.oracle.output import Output
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.stream import TextStream

_LONGEST_PERIOD = 1024
_LEAST_REPEATS = 3
_SHORTEST_LOOP = 24


@dataclass(frozen=True)
class Loop:
    start: int
    period: int


def overruns(output: Output, frontend: Frontend) -> Iterator[Finding]:
    """Each finding is at the first token that should not be there."""
    params = output.params
    tokens = output.tokens
    limit = params.max_tokens
    if limit is not None and len(tokens) > limit and not output.retokenised:
        yield Finding("limit", limit, f"it has {len(tokens)} tokens, past max_tokens={limit}")

    ends = set(params.stop_token_ids or ()) | (set() if params.ignore_eos else frontend.end_tokens)
    if (at := next((at for at, x in enumerate(tokens[:-1]) if x in ends), None)) is not None:
        excuse = "; if it was asked to, say ignore_eos" * (tokens[at] in frontend.end_tokens)
        yield Finding("stop", at + 1, f"it goes on past the end token {tokens[at]}{excuse}")

    if params.stop:
        tokenizer = frontend.need_tokenizer("a stop string")
        stream = TextStream(tokenizer, params.stop, keep_stop=True, skip_special=True)
        for count, token in enumerate(tokens[:-1], 1):
            stream.add(token, may_stop=count > params.min_tokens)
            if stream.stop:
                yield Finding("stop", count, f"it goes on past the stop string {stream.stop!r}")
                return


def final_loop(tokens: list[int]) -> Loop | None:
    """The longest run at the end that repeats one stretch of tokens."""
    backwards = np.array(tokens[::-1])
    loops = []
    for period in range(1, min(len(tokens) // _LEAST_REPEATS, _LONGEST_PERIOD) + 1):
        length = period + np.append(backwards[period:] == backwards[:-period], False).argmin()
        if length >= max(_LEAST_REPEATS * period, _SHORTEST_LOOP):
            loops.append(Loop(len(tokens) - int(length), period))
    return min(loops, key=lambda loop: loop.start, default=None)
