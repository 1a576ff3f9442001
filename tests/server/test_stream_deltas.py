"""A request's deltas add up to its whole output, however they are merged on the way."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import InputError
from mtp_serve.worker import Unread
from testkit.rig import job, outcome, poison, varied
from testkit.tiny import TURN_END

BYTES = dict.fromkeys([*b"abc", *"é語".encode()], 30)
JOBS = st.builds(
    lambda salt, **params: job(5, salt, logit_bias=BYTES | {TURN_END: 28}, **params),
    salt=st.integers(0, 3),
    n=st.integers(1, 2),
    max_tokens=st.integers(1, 14),
    ignore_eos=st.booleans(),
    stop=st.sampled_from([[], [], ["ab", "cca"]]),
    stop_token_ids=st.sampled_from([[], [ord("c")]]),
    include_stop_str_in_output=st.booleans(),
    logprobs=st.sampled_from([None, 2]),
)


def deltas_of(rig):
    while rig.llm.has_unfinished_requests():
        yield from rig.llm.step(deltas=True)


@settings(max_examples=40)
@given(one=JOBS)
def test_deltas_add_up_to_the_output_that_is_built_a_token_at_a_time(rigs, one):
    """A request with log-probabilities takes its tokens one by one, and one without in bulk."""
    rig = rigs("qwen3_next", "float32")
    expected = rig.reference(one.having(logprobs=2)).outputs
    if one.params.logprobs is None:
        expected = [replace(out, logprobs=None, cumulative_logprob=None) for out in expected]
    rig.begin([one], k=3)
    rig.add("0", one, varied(3))
    unread = Unread()
    for delta in deltas_of(rig):
        assert all(0 < len(out.token_ids) <= 4 for out in delta.outputs)
        unread.add(delta)
    merged = unread.take()
    assert merged.finished
    assert merged.outputs == expected
    assert unread.take().outputs == []


@pytest.mark.parametrize("position", [1, 2, 3, 4])
def test_a_stop_token_anywhere_in_a_window_ends_a_request_that_wants_only_its_tokens(rig, position):
    plain = job(5, max_tokens=12, logprobs=None)
    tokens = rig.reference(plain).outputs[0].token_ids
    assert tokens[position] not in tokens[:position]
    one = plain.having(stop_token_ids=[tokens[position]])
    rig.begin([one], k=3)
    rig.add("0", one, lambda done: 3)
    outs = [delta.outputs[0] for delta in deltas_of(rig)]
    assert [out.token_ids for out in outs] == [tokens[:1], tokens[1 : position + 1]]
    assert outs[-1].finish_reason == "stop"


def test_the_stats_count_every_row_of_a_step(rig):
    jobs = [job(5, salt, max_tokens=7) for salt in range(3)]
    rig.begin(jobs, k=3, blocks=8)
    before = rig.llm.stats()
    for index, one in enumerate(jobs):
        rig.add(str(index), one, lambda done: 2)
    list(deltas_of(rig))
    after = rig.llm.stats()
    pairs = zip_longest(after.accepted_by_position, before.accepted_by_position, fillvalue=0)
    assert [now - then for now, then in pairs][:2] == [6, 6]
    assert (after.drafts - before.drafts, after.draft_tokens - before.draft_tokens) == (6, 18)


def test_deltas_hold_each_traced_step_once(rig):
    one = job(5, trace=True)
    (whole,) = rig.check([one], varied(3), k=3)
    rig.reset(k=3)
    rig.add("0", one, varied(3))
    assert [step for delta in deltas_of(rig) for step in delta.outputs[0].steps] == whole.steps


def test_only_the_first_delta_scores_the_prompt_even_if_another_sample_gets_ahead(rig):
    one = job(200, n=2, prompt_logprobs=1)
    expected = rig.reference(one)
    rig.reset(blocks=2, snapshots=4)
    rig.llm.generate(one.ids, one.having(n=1, prompt_logprobs=None).params)
    rig.llm.add_request("0", one.ids, one.params)
    first, *later = deltas_of(rig)
    assert len(first.outputs[1].token_ids) > len(first.outputs[0].token_ids) == 1
    assert all(delta.prompt_logprobs is None for delta in later)
    unread = Unread()
    for delta in (first, *later):
        unread.add(delta)
    assert outcome(unread.take()) == outcome(expected)


def test_nan_ends_a_request_that_wants_only_its_tokens(rig):
    one = job(5, logprobs=None)
    rig.engine.runs_ahead = False
    rig.llm.add_request("0", one.ids, one.params)
    rig.step()
    poison(rig, np.nan, slots=rig.sample("0").slot)
    (delta,) = deltas_of(rig)
    (out,) = delta.outputs
    assert (len(out.token_ids), out.finish_reason) == (1, "error")


def test_deltas_must_be_a_bool(rig):
    with pytest.raises(InputError, match="deltas"):
        rig.llm.step(deltas="no")
