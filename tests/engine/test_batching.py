"""The ways in which engines have mixed up requests' state. Each must equal its reference."""

from itertools import cycle, permutations

import jax
import numpy as np
import pytest

from mtp_jax.limits import BLOCK, SCRATCH
from testkit.rig import LIMIT, job, on_host, poison, varied
from testkit.tiny import END_OF_TEXT


def assert_same_bits(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_padding_rows_are_never_taken_for_work(rig, k):
    """Occupancy rises from 1 to the whole batch, and falls again."""
    jobs = [job(5 + index, max_tokens=30 + 5 * index) for index in range(4)]
    occupancy = []
    rig.begin(jobs, k=k)
    with rig.decoding_padded_to(4):
        for index, one in enumerate(jobs):
            rig.add(str(index), one, varied(k))
            rig.step_until_tokens(str(index), 2)
            occupancy.append(len(rig.scheduler.running))
        rig.finish()
    assert occupancy == [1, 2, 3, 4]


def test_padding_touches_no_slot_or_page_but_the_scratch_ones(rig):
    jobs = [job(length, max_tokens=60) for length in (7, 70, 9)]
    rig.begin(jobs, k=2)
    rig.scheduler.free_slots.rotate(1)  # The last slot, the first, the second.
    rig.scheduler.pool.free.rotate(1)
    poison(rig, 3.0)
    before = on_host(rig.runner.state)
    for index, one in enumerate(jobs):
        rig.add(str(index), one, varied(2))
    for _ in range(20):
        rig.step()
    after = on_host(rig.runner.state)
    running = rig.scheduler.running
    assert [seq.slot for seq in running] == [16, 1, 2]
    used = {
        "slots": [SCRATCH, 16, 1, 2],
        "pages": [SCRATCH, *(page for seq in running for page in seq.pages)],
    }
    for part, rows in used.items():
        idle = (
            [np.delete(array, rows, axis=0) for array in jax.tree.leaves(getattr(state, part))]
            for state in (before, after)
        )
        assert_same_bits(*idle)
    rig.finish()


@pytest.mark.parametrize("slots", list(permutations([1, 2, 3])))
def test_a_prompt_is_admitted_while_others_decode(rig, slots):
    jobs = [job(5, max_tokens=20), job(6, max_tokens=20), job(BLOCK + 1)]
    rig.begin(jobs, k=2)
    rig.scheduler.free_slots = type(rig.scheduler.free_slots)(slots)
    for index, one in enumerate(jobs):
        rig.add(str(index), one, varied(2))
        rig.step_until_tokens(str(index), 2)
    assert tuple(seq.slot for seq in rig.scheduler.running) == slots
    rig.finish()


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, BLOCK + 4])
def test_a_prompt_as_long_as_a_window_is_still_a_prompt(rig, length):
    rig.check([job(length)], varied(3), k=3)
    rig.check([job(length, salt) for salt in range(4)], varied(3), k=3, blocks=8)


def test_accepted_counts_stay_with_their_requests(rig):
    jobs = [job(8, salt, max_tokens=6 if salt == 0 else 20, trace=True) for salt in range(4)]
    rig.begin(jobs, k=3, slots=3)
    rights = [3, 0, 1, 2]
    for index, right in enumerate(rights):
        rig.add(str(index), jobs[index], right)
    rig.step_until_tokens("3")
    assert rig.sample("3").slot == 1
    rig.finish()
    for index, right in enumerate(rights):
        assert {step.accepted for step in rig.latest[str(index)].outputs[0].steps[:-1]} == {right}


@pytest.mark.parametrize("accepted", range(9))
def test_rejected_drafts_leave_nothing_in_the_state(rig, accepted):
    """With 8 drafts the window is twice as long as the convolution."""
    one = job(60, max_tokens=30)
    states = []
    for k, steps in [(8, 1), (0, accepted + 1)]:
        rig.begin([one], k=k)
        rig.add("only", one, accepted)
        for _ in range(1 + steps):
            rig.step()
        rig.engine.k = 0  # One more step applies what the log held.
        rig.step()
        seq = rig.sample("only")
        state = on_host(rig.runner.state)
        slots = state.slots.replace(deltanet=state.slots.deltanet.replace(log={}))
        held = jax.tree.map(lambda array, slot=seq.slot: array[slot], slots)
        cache = [
            np.concatenate(pool[seq.pages], axis=2)[:, :, : seq.num_computed_tokens]
            for pool in jax.tree.leaves(state.pages)
        ]
        states.append((held, cache))
    assert states[0][0].length == 62 + accepted
    assert_same_bits(*states)


def test_the_number_of_drafts_may_change_at_every_step(rig):
    one = job(10, max_tokens=30, trace=True)
    rig.begin([one])
    rig.add("only", one, 3)
    rig.step()
    for rig.engine.k in cycle([3, 0, 3, 1, 0]):
        if not rig.llm.has_unfinished_requests():
            break
        rig.step()
    rig.finish()
    assert [step.accepted for step in rig.latest["only"].outputs[0].steps[:5]] == [3, 0, 3, 1, 0]


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 6])
def test_an_aborted_request_leaves_nothing_in_its_slot(rig, steps):
    """The first request is aborted while it waits, in prefill, and while it decodes."""
    first = job(150, max_tokens=40, presence_penalty=1.0)
    second = job(1, frequency_penalty=1.0)
    rig.begin([first, second], k=2, slots=1, pages=4)
    rig.add("first", first, 2)
    for _ in range(steps):
        rig.step()
    assert rig.abort("first").outputs[0].finish_reason == "abort"
    rig.add("second", second, varied(2))
    rig.finish()
    assert (len(rig.scheduler.free_slots), len(rig.scheduler.pool.free)) == (1, 4)


@pytest.mark.parametrize("snapshots", [0, 4])
@pytest.mark.parametrize("steps", range(1, 9))
def test_a_request_resumes_in_another_slot_after_any_step(rig, steps, snapshots):
    """Its output and its drafts are those of an unbroken run, and nothing is counted twice."""
    penalties = {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.05}
    bias = {1: 34.0, 2: 33.0, 3: 32.0, END_OF_TEXT: 50.0}  # It ends as soon as it may.
    ending = {"min_tokens": 25, "max_tokens": 40, "ignore_eos": False, "logit_bias": bias}
    one = job(122, temperature=steps % 2, prompt_logprobs=1, trace=True, **penalties, **ending)
    (unbroken,) = rig.check([one], k=2)
    rig.reset(k=2, snapshots=snapshots)
    before = rig.llm.stats()
    rig.add("only", one)
    rig.engine.runs_ahead = False
    for _ in range(steps):
        rig.step()
    seq = rig.sample("only")
    slot = seq.slot
    poison(rig, np.nan, slots=slot, pages=seq.pages[len(seq.cached_blocks) :])
    rig.scheduler.preempt(seq)
    rig.step()
    assert seq.slot not in (slot, SCRATCH)
    rig.finish()
    assert rig.latest["only"].outputs == [unbroken]
    assert [len(x.outputs[0].steps) for x in rig.history["only"]] == [
        *range(len(unbroken.steps) + 1)
    ]
    after = rig.llm.stats()
    counted = ["preemptions", "prompt_tokens", "cached_tokens", "generated_tokens"]
    assert [getattr(after, name) - getattr(before, name) for name in counted] == [1, 122, 0, 26]


def test_requests_give_way_when_pages_run_out(rig):
    rig.check([job(60, salt, max_tokens=80) for salt in range(4)], varied(2), k=2, pages=5)
    assert rig.preemptions >= 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_dead_memory_may_hold_anything(rig, value):
    """The head's drafts must not change either, though no output would show it."""
    jobs = [job(length, trace=True) for length in (1, 63, 70)]
    clean = rig.check(jobs, k=2, blocks=8)
    rig.begin(jobs, k=2, blocks=8)
    poison(rig, value)
    for index, one in enumerate(jobs):
        rig.add(str(index), one)
    rig.finish()
    assert [rig.latest[str(index)].outputs[0] for index in range(3)] == clean


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("steps", [1, 5])
def test_a_request_that_turns_nan_fails_alone(rig, steps, temperature):
    """It turns in prefill, or while decoding. The next request inherits its slot and pages."""
    jobs = [job(130, temperature=temperature), job(6, max_tokens=30), job(7)]
    rig.begin(jobs, k=2, slots=2, pages=4)
    for name, one in zip(["victim", "beside", "after"], jobs, strict=True):
        rig.add(name, one, 0)
    rig.step()
    if steps > 1:
        rig.step_until_tokens("victim", steps)
    victim = rig.sample("victim")
    emitted = list(victim.token_ids)
    poison(rig, np.nan, slots=victim.slot, pages=victim.pages)
    rig.finish(but=["victim"])
    (out,) = rig.latest["victim"].outputs
    assert (out.finish_reason, out.token_ids) == ("error", emitted)
    assert "NaN" in out.error


@pytest.mark.parametrize("length", range(LIMIT - 5, LIMIT))
def test_drafts_may_reach_past_the_context_limit(rig, length):
    long, _ = rig.check([job(length, max_tokens=None), job(3, max_tokens=30)], 3, k=3)
    assert (len(long.token_ids), long.finish_reason) == (LIMIT - length, "length")


def test_an_interrupted_step_fails_what_ran_and_keeps_what_waited(rig, monkeypatch):
    jobs = [job(5), job(6)]
    rig.begin(jobs, k=2, slots=1)
    rig.add("running", jobs[0])
    rig.add("waiting", jobs[1])
    rig.step()
    with monkeypatch.context() as patch:
        patch.setattr(rig.runner, "decode", lambda batch: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rig.step()
    rig.finish(but=["running"])
    assert "ZeroDivisionError" in rig.latest["running"].outputs[0].error
