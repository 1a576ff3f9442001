"""The device is given each step before the last is read, and no request can tell."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax.limits import BLOCK
from testkit.rig import LIMIT, job
from testkit.tiny import END_OF_TEXT

# Under this bias the random head is often right, and answers end when nobody expects it.
FEW = {"logit_bias": {1: 34.0, 2: 30.0, END_OF_TEXT: 29.0}, "temperature": 2, "ignore_eos": False}
JOBS = [
    job(length, salt, max_tokens=limit, **FEW)
    for salt, (length, limit) in enumerate(
        [(58, 40), (3, 9), (125, 30), (60, 2), (64, 25), (61, 1)]
    )
]


def test_a_step_is_launched_before_the_last_is_read(rig, monkeypatch):
    one = job(5, max_tokens=4)
    events = []
    rig.begin([one])

    def noted(name, call, *given):
        events.append(name if name == "run" else "read")
        return call(*given)

    for target, name in (
        (rig.runner, "run"),
        (rig.engine, "_process_prefill"),
        (rig.engine, "_process_decode"),
    ):
        monkeypatch.setattr(target, name, partial(noted, name, getattr(target, name)))
    rig.add("only", one)
    rig.finish()
    assert events == ["run", *["run", "read"] * 3, "read"]


def test_a_step_for_a_request_that_had_ended_is_dropped(rig):
    free = job(5)
    ended = free.having(stop_token_ids=[rig.reference(free).outputs[0].token_ids[3]])
    rig.begin([free, ended], slots=1)
    before = rig.llm.stats().generated_tokens
    rig.add("ended", ended)
    rig.finish()
    assert rig.engine._pending is not None
    rig.add("next", free)
    assert [len(x.outputs[0].token_ids) for x in rig.llm.step()] == [1]
    rig.finish()
    assert rig.llm.stats().generated_tokens - before == 4 + 12


def test_no_window_starts_past_the_end_of_the_context(rig):
    (out,) = rig.check([job(LIMIT - 20, max_tokens=None, logit_bias={1: 50})], k=3, blocks=8)
    assert len(out.token_ids) == 20


@pytest.mark.parametrize("snapshots", [0, 4])
@pytest.mark.parametrize("start", range(57, 67))
def test_a_preempted_request_keeps_the_tokens_of_its_step_in_flight(rig, start, snapshots):
    """That step may pass a block's end. For the longest prompts it is the prefill's last."""
    one = job(start, max_tokens=30, logit_bias={1: 9.0}, frequency_penalty=0.1, trace=True)
    (unbroken,) = rig.check([one], k=2)
    rig.reset(k=2, snapshots=snapshots)
    rig.add("only", one)
    rig.step() if start > BLOCK else rig.step_until_tokens("only", 2)
    assert rig.engine._pending.unfinished == [rig.sample("only")]
    rig.scheduler.preempt(rig.sample("only"))
    rig.finish()
    assert rig.latest["only"].outputs == [unbroken]


@settings(max_examples=25)
@given(
    order=st.lists(st.sampled_from(JOBS), min_size=4, max_size=9),
    pages=st.integers(3, 5),
    aborted=st.integers(0, 8),
    after=st.integers(1, 12),
)
def test_ends_aborts_and_preemptions_in_flight_change_nothing(rigs, order, pages, aborted, after):
    rig = rigs("qwen3_next", "float32")
    rig.begin(JOBS, k=2, slots=3, pages=pages, blocks=2, snapshots=2)
    with rig.decoding_padded_to(4), rig.prefill_padded_to(2):
        for index, one in enumerate(order):
            rig.add(str(index), one)
        for _ in range(after):
            rig.step()
        if str(aborted) in rig.engine.requests:
            rig.abort(str(aborted))
        rig.finish()
    assert (len(rig.scheduler.free_slots), rig.scheduler.pool.available) == (3, pages)


def test_several_steps_give_one_delta_and_stop_when_a_request_ends(rig):
    short, long = job(5, max_tokens=4), job(7, max_tokens=12)
    expected = [rig.reference(one).outputs[0] for one in (short, long)]
    rig.begin([short, long])
    rig.add("short", short)
    rig.add("long", long)
    seen = []
    first = rig.llm.step(deltas=True, until=seen.append)
    assert [(one.request_id, one.finished) for one in first] == [("short", True), ("long", False)]
    assert sum("short" in names for names in seen) == 4
    (second,) = rig.llm.step(deltas=True, until=lambda names: True)
    assert len(second.outputs[0].token_ids) == 1
    (third,) = rig.llm.step(deltas=True, until=seen.append)
    assert first[0].outputs[0].token_ids == expected[0].token_ids
    parts = [one.outputs[0] for one in (first[1], second, third)]
    assert [token for part in parts for token in part.token_ids] == expected[1].token_ids
    assert "".join(part.text for part in parts) == expected[1].text
