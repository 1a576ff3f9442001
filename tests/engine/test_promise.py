"""A request's tokens and log-probabilities do not depend on the drafts or on the other requests."""

from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.rig import job, varied

pytestmark = pytest.mark.newest
MODELS = ["qwen3_next", "qwen3_5"]  # MoE and dense.
DTYPES = ["float32", "bfloat16"]
DRAFTS = [0, 1, 2, 3, 5]
BATCH_SIZES = [1, 2, 3, 7, 16]  # One for each bucket.
BUDGETS = [1, 2, 8]  # Blocks.
LENGTHS = [70, 1, 129, 64, 5, 63, 200, 2, 65, 31, 128, 3, 90, 17, 4, 190]
STYLES = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "prompt_logprobs": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 1.2, "min_p": 0.02, "presence_penalty": 0.7, "ignore_eos": False},
]
JOBS = [
    job(length, max_tokens=14 + index % 5, **STYLES[index % 4])
    for index, length in enumerate(LENGTHS)
]
CASES = [
    (MODELS[(i + j) % 2], DTYPES[(i + j) // 2 % 2], k, batch_size, BUDGETS[(i + 2 * j) % 3])
    for (i, k), (j, batch_size) in product(enumerate(DRAFTS), enumerate(BATCH_SIZES))
]


def test_the_cases_cover_every_pair_of_settings():
    axes = [MODELS, DTYPES, DRAFTS, BATCH_SIZES, BUDGETS]
    for a, b in combinations(range(len(axes)), 2):
        assert {(case[a], case[b]) for case in CASES} == set(product(axes[a], axes[b]))


def marked(case):
    """Each case compiles programs of its own, so the usual run keeps to a few."""
    usual = case[:3] == ("qwen3_5", "bfloat16", 2)
    return pytest.param(*case, marks=() if usual else pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "dtype", "k", "batch_size", "blocks"), list(map(marked, sorted(CASES)))
)
def test_output_is_bit_identical(rigs, kind, dtype, k, batch_size, blocks):
    rig = rigs(kind, dtype)
    rig.begin(JOBS)
    with rig.decoding_padded_to(1 << (batch_size - 1).bit_length()), rig.prefill_padded_to(blocks):
        for start in range(
            0, max(batch_size, len(STYLES)), batch_size
        ):  # Greedy and sampled in every case.
            rig.check(JOBS[start : start + batch_size], varied(k), k=k, blocks=blocks)
        rig.check(JOBS[:batch_size], k=k, blocks=blocks)  # With the head's own drafts.


@pytest.mark.slow
def test_every_number_of_concurrent_requests(rig):
    for batch_size in range(1, 17):
        rig.check(JOBS[:batch_size], varied(2), k=2, blocks=8)


def test_the_most_drafts(rig):
    (out,) = rig.check([job(60, max_tokens=60, trace=True)], lambda done: 9 - done % 4, k=8)
    assert max(step.accepted for step in out.steps) == 8


EVENTS = st.one_of(
    st.tuples(st.just("add"), st.integers(0, len(JOBS) - 1)),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["abort", "preempt", "drafts"]), st.integers(0, 3)),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    events=st.lists(EVENTS, min_size=15, max_size=40),
    slots=st.integers(1, 4),
    pages=st.integers(4, 9),
    blocks=st.integers(1, 2),
)
def test_arrivals_aborts_and_preemptions_change_nothing(rigs, events, slots, pages, blocks):
    rig = rigs("qwen3_next", "float32")
    rig.begin(JOBS, k=2, slots=slots, pages=pages, blocks=blocks)
    for serial, (event, number) in enumerate([("add", 0), ("add", 3), *events]):
        names = list(rig.engine.requests)
        running = rig.scheduler.running
        if event == "add":
            rig.add(str(serial), JOBS[number], varied(3))
        elif event == "step":
            for _ in range(number):
                rig.step()
        elif event == "abort" and names:
            rig.abort(names[number % len(names)])
        elif event == "preempt" and running:
            rig.scheduler.preempt(running[number % len(running)])
        elif event == "drafts":
            rig.engine.k = number
    rig.finish()
    assert (len(rig.scheduler.free_slots), len(rig.scheduler.pool.free)) == (slots, pages)
