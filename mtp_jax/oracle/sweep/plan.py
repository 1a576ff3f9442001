"""Chooses which conditions a sweep sends, and with which sampling parameters."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.oracle.sweep.conditions import FILTERED, SAMPLED, Condition
from mtp_jax.oracle.sweep.files import Replay

NEUTRAL = {
    "temperature": 0,
    "top_k": -1,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
"""The parameters that other servers would fill in from a generation config, each switched off.

This list follows what those servers accept, so a new parameter of ours does not belong in it.
"""

_SAMPLING: dict[str, dict[str, float]] = {
    SAMPLED: {"temperature": 1},
    FILTERED: {"temperature": 0.7, "top_k": 20, "top_p": 0.95},
}


def with_sampling(conditions: Iterable[Condition], given: Mapping[str, Any]) -> list[Replay]:
    """A `given` temperature holds for every request, so no condition is needed to add sampling."""
    return [
        Replay(one, {**NEUTRAL, **_SAMPLING.get(one.name, {}), **given})
        for one in conditions
        if one.name not in _SAMPLING or "temperature" not in given
    ]


def chosen(plan: Sequence[Replay], only: Sequence[str], skip: Sequence[str]) -> list[Replay]:
    """Keep the conditions whose names match a pattern in `only`, if any, and none in `skip`."""
    names = [one.condition.name for one in plan]

    def matching(patterns: Sequence[str]) -> set[str]:
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                listed = ", ".join(map(repr, names))
                raise InputError(f"no condition is named {pattern!r:.60}; there are {listed}")
        return {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}

    kept = matching(only or ["*"]) - matching(skip)
    if not kept:
        raise InputError("--skip leaves no condition to send")
    return [one for one in plan if one.condition.name in kept]
