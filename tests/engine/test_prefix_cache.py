"""A warm request equals a cold one bit for bit, drafts included."""

from dataclasses import replace

import numpy as np
import pytest

from mtp_jax import LLM
from mtp_jax.limits import BLOCK
from testkit.rig import Job, job, poison, varied

CACHED = {"k": 2, "snapshots": 16}
FEW = {1: 34.0, 2: 30.0}  # Under this bias the random head is often right.


def cold_then_warm(rig, waves, **engine):
    """Each wave runs together, after the one before. Gives the tokens that each job skipped."""
    jobs = [one.having(trace=True) for wave in waves for one in wave]
    cold = [rig.check([one], k=2)[0] for one in jobs]
    rig.reset(**CACHED | engine)
    names = iter(range(len(jobs)))
    for wave in waves:
        for _, index in zip(wave, names, strict=False):
            rig.add(str(index), jobs[index])
        rig.finish()
    results = [rig.latest[str(index)] for index in range(len(jobs))]
    assert [result.outputs[0] for result in results] == cold  # With every step's drafts.
    return [result.num_cached_tokens for result in results]


def sibling(one, common, length=150):
    return replace(one, prompt=one.prompt[:common] + job(length - common, salt=7).prompt)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_snapshot_is_filed_under_its_own_length(rig, blocks):
    """Two prompts share the budget, and each ends within a block."""
    first = job(150)
    second = job(200, temperature=0)
    waves = [[first, second], [second], [first], [first, second]]
    assert cold_then_warm(rig, waves, blocks=blocks) == [0, 0, 192, 128, 128, 192]


def test_a_budget_that_is_no_multiple_of_a_block_is_rounded_down(checkpoint):
    llm = LLM(checkpoint("qwen3_5"), max_num_batched_tokens=150)
    assert llm._engine._runner.capacity.blocks_per_step == 2


@pytest.mark.parametrize(
    ("common", "skipped"), [(63, 0), (64, 64), (65, 64), (127, 64), (128, 128), (140, 128)]
)
def test_pages_and_recurrent_state_resume_at_the_same_place(rig, common, skipped):
    first = job(140)
    assert cold_then_warm(rig, [[first], [sibling(first, common)], [first]]) == [0, skipped, 128]


def test_a_prompt_of_whole_blocks_reads_its_last_again(rig):
    first = job(128)
    assert cold_then_warm(rig, [[first], [first], [sibling(first, 128, 129)]]) == [0, 64, 128]


def next_turn(first, answer):
    return Job(first.prompt + answer + job(9, salt=5).prompt, replace(first.params, max_tokens=12))


@pytest.mark.parametrize(
    ("length", "answer", "skipped", "bias"),
    [
        (63, 1, 0, {}),
        (63, 2, 64, {}),
        (64, 64, 64, FEW),
        (64, 65, 128, {}),
        *((length, 20, 128, FEW) for length in (118, 119, 120)),
    ],
)
def test_a_next_turn_resumes_at_the_last_block_of_our_answer(rig, length, answer, skipped, bias):
    """The model has not read an answer's last token, so a block that ends with it is read again."""
    first = job(length, max_tokens=answer, logit_bias=bias, temperature=2)
    second = next_turn(first, rig.reference(first).outputs[0].token_ids)
    assert cold_then_warm(rig, [[first], [second]]) == [0, skipped]


def test_a_next_turn_may_leave_out_the_end_of_our_answer(rig):
    first = job(60, max_tokens=135)
    answer = rig.reference(first).outputs[0].token_ids
    turns = [[next_turn(first, answer[:kept])] for kept in (67, 68, 131, 135)]
    assert cold_then_warm(rig, [[first], *turns]) == [0, 0, 128, 128, 192]


@pytest.mark.parametrize("ending", ["stop", "abort"])
@pytest.mark.parametrize("total", range(126, 131))
def test_only_the_output_enters_the_cache_however_it_ends(rig, total, ending):
    """The device goes on past the end, with drafts that are accepted and a step run ahead."""
    free = job(total - 20, max_tokens=40)
    whole = rig.reference(free).outputs[0].token_ids
    last = next(at for at in range(19, 40) if whole[at] not in whole[:at])
    first = free.having(stop_token_ids=[whole[last]]) if ending == "stop" else free
    second = next_turn(free, whole).having(trace=True)
    (cold,) = rig.check([second], k=2)

    def right_drafts(seq):
        emitted = seq.num_computed_tokens + seq.num_in_flight + 1 - len(seq.prompt)
        return whole[emitted : emitted + 2]

    rig.begin([first], **CACHED)
    rig.add("first", first)
    rig.engine.script = right_drafts
    rig.step_until_tokens("first", last + 1)
    result = rig.abort("first") if ending == "abort" else rig.latest["first"]
    read = len(first.prompt) + len(result.outputs[0].token_ids) - 1
    rig.engine.script = None
    rig.add("second", second)
    rig.finish()
    assert rig.latest["second"].outputs == [cold]
    assert rig.latest["second"].num_cached_tokens == read // BLOCK * BLOCK


@pytest.mark.parametrize("steps", [1, 40])
def test_a_request_that_turned_nan_leaves_nothing_in_the_cache(rig, steps):
    one = job(100, max_tokens=90)
    rig.begin([one], **CACHED)
    rig.add("victim", one, right=0)
    for _ in range(steps):
        rig.step()
    victim = rig.sample("victim")
    poison(rig, np.nan, slots=victim.slot, pages=victim.pages)
    rig.finish(but=["victim"])
    assert rig.latest["victim"].outputs[0].finish_reason == "error"
    rig.add("again", one, right=0)
    rig.finish(but=["victim"])


def test_a_prompt_to_be_scored_is_read_whole_and_warms_the_cache(rig):
    scored = job(140, prompt_logprobs=2)
    waves = [[scored], [scored.having(prompt_logprobs=None)], [scored]]
    assert cold_then_warm(rig, waves) == [0, 128, 0]
    assert len(rig.latest["2"].prompt_logprobs) == 140


@pytest.mark.parametrize("slots", [2, 4])
def test_samples_of_one_prompt_share_all_but_its_last_block(rig, monkeypatch, slots):
    one = job(200, n=4, prompt_logprobs=1)
    starts = []
    prefill = rig.runner.prefill

    def counting(blocks, snapshots):
        starts.extend(start // BLOCK for _, start in blocks)
        return prefill(blocks, snapshots)

    rig.reference(one)
    monkeypatch.setattr(rig.runner, "prefill", counting)
    rig.check([one], slots=slots, blocks=2, **CACHED)
    assert sorted(starts) == [0, 1, 2, 3, 3, 3, 3]


def test_a_salt_keeps_tenants_apart(rig):
    ours, theirs, none = (replace(job(70), salt=salt) for salt in ("ours", "theirs", None))
    waves = [[ours, theirs], [none], [theirs], [replace(ours, salt="others")]]
    assert cold_then_warm(rig, waves) == [0, 0, 0, 64, 0]
    first = replace(job(60), salt="ours")
    second = next_turn(first, rig.reference(first).outputs[0].token_ids)
    assert cold_then_warm(rig, [[first], [second], [replace(second, salt="ours")]]) == [0, 0, 64]
    with pytest.raises(ValueError, match="cache_salt"):
        rig.llm.generate({"prompt": "a", "cache_salt": ""})


def test_sharers_survive_preemption_and_eviction(rig):
    first = job(125, max_tokens=70)
    jobs = [first, sibling(first, 70, 126), job(190), sibling(first, 125, 127), first]
    rig.check(jobs, varied(2), k=2, slots=3, pages=6, snapshots=2, blocks=2)
    assert rig.preemptions
    assert rig.latest["1"].num_cached_tokens == 64


def test_asking_for_logits_leaves_no_stale_page(rig):
    one = job(70)
    rig.check([one], **CACHED)
    assert np.isfinite(rig.llm.logits(job(130, salt=1).prompt[:64])).all()
    rig.add("again", one)
    rig.finish()


def test_it_is_on_by_default_and_keeps_to_its_budget(checkpoint):
    def snapshots(**options):
        return LLM(checkpoint("qwen3_next"), **options).stats().snapshots

    assert snapshots() > 0 == snapshots(enable_prefix_caching=False)
    one = 4 * (4 * 64 * 32 + 3 * (2 * 2 * 32 + 4 * 64) + 96)  # Memory, convolution, hidden state.
    assert snapshots(prefix_cache_memory_bytes=4 * one - 1) == 3
    with pytest.warns(UserWarning, match="the prefix cache is off"):
        assert snapshots(prefix_cache_memory_bytes=one - 1) == 0
