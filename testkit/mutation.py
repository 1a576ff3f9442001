"""A Hypothesis strategy that damages valid JSON, for tests of the code that reads it."""

from copy import deepcopy

from hypothesis import strategies as st

WRONG_VALUES = [
    *(None, True, 0, -1, 7, 10**400, 0.5, float("nan"), float("inf"), "", "x", "\ud800"),
    *([], [None], [7], ["x"], [[]], [[7]], [{}], {}, {"id": []}, {"logprob": {}}, {"3": {}}),
]


def places(value):
    """Yield every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def mutated(draw, valid):
    """A copy of the list `valid`, in which up to three values are replaced or deleted."""
    damaged = deepcopy(valid)
    for _ in range(draw(st.integers(1, 3))):
        if choices := list(places(damaged)):
            container, key = choices[draw(st.integers(0, len(choices) - 1))]
            choice = draw(st.integers(0, len(WRONG_VALUES) + 3))
            if choice < len(WRONG_VALUES):
                container[key] = deepcopy(WRONG_VALUES[choice])
            else:
                del container[key]
    return damaged
