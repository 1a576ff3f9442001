"""The logits at a position have the same bits whether the tokens up to it were prompt or output."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

from mtp_jax import InputError
from mtp_jax.llm import engine_of
from testkit.rig import LIMIT, Job, Rig, chosen_logprobs, compilations, job, varied
from testkit.tiny import CONFIGS, VOCAB, random_tensors, write_checkpoint

# Prompts end before, at and after a block's edge, and so do the answers.
JOBS = [
    job(3, max_tokens=301, temperature=0.8, top_k=20, repetition_penalty=1.2),
    job(63, max_tokens=65, temperature=0),
    job(64, max_tokens=65, top_p=0.9),
    job(65, max_tokens=62),
]
CUTS = [1, 60, 61, 62, 290]  # Answer tokens of the first job, after which it is continued.
# For each rig, the rows of a decode with three drafts that `test_promise` compiles too.
ROWS = {
    ("qwen3_next", "float32"): 2,
    ("qwen3_next", "bfloat16"): 8,
    ("qwen3_5", "float32"): 4,
    ("qwen3_5", "bfloat16"): 1,
}
RIGS = [
    pytest.param(*rig, marks=() if rig == ("qwen3_next", "float32") else pytest.mark.slow)
    for rig in ROWS
]


def as_prompts(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


def bits(logprobs):
    return np.asarray(logprobs, np.float32).view(np.uint32).tolist()


@contextmanager
def scoring_in_steps_of(rig, blocks):
    capacity = replace(rig.runner.capacity, blocks_per_step=blocks)
    with mock.patch.object(rig.runner, "capacity", capacity), engine_of(rig.llm).padded(rows=1):
        yield


@pytest.fixture
def llm(rig):
    with scoring_in_steps_of(rig, 8):
        yield rig.llm


def generate(rig, k, rows):
    """Some of the drafts are right, so that tokens come from every place in a window."""
    if k == 0:
        return [rig.reference(one).outputs[0] for one in JOBS]
    rig.begin(JOBS)
    with rig.decoding_padded_to(rows):
        return rig.check(JOBS, varied(k), k=k, slots=rows)


def check_rescoring(rig, answers, blocks):
    wholes = [one.prompt + out.token_ids for one, out in zip(JOBS, answers, strict=True)]
    rig.reset()
    with scoring_in_steps_of(rig, blocks):
        scores = rig.llm.score(as_prompts(*wholes))
    for one, out, whole, scored in zip(JOBS, answers, wholes, scores, strict=True):
        start = len(one.prompt)
        assert bits(scored[start:]) == bits(chosen_logprobs(out))
        params = replace(one.params, max_tokens=1, prompt_logprobs=one.params.logprobs)
        entries = rig.reference(Job(whole, params)).prompt_logprobs
        assert entries[start:] == out.logprobs
        of_prompt = [entries[at][whole[at]].logprob for at in range(1, len(whole))]
        assert bits(scored[1:]) == bits(of_prompt)


def check_continuing(rig, answer):
    """The reference runs with no prefix cache, so prefill reads what decode wrote before."""
    params = replace(JOBS[0].params, max_tokens=6)
    for cut in CUTS:
        (rest,) = rig.reference(Job(JOBS[0].prompt + answer.token_ids[:cut], params)).outputs
        assert rest.token_ids == answer.token_ids[cut : cut + 6]
        assert rest.logprobs == answer.logprobs[cut : cut + 6]


@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.parametrize(("kind", "dtype"), RIGS)
def test_an_answer_is_rescored_to_the_bit(rigs, kind, dtype, k):
    rig = rigs(kind, dtype)
    check_rescoring(rig, generate(rig, k, ROWS[kind, dtype]), blocks=8)


@pytest.mark.parametrize(("kind", "dtype"), RIGS)
def test_continuing_an_answer_as_a_prompt_gives_the_rest_of_it(rigs, kind, dtype):
    rig = rigs(kind, dtype)
    check_continuing(rig, rig.reference(JOBS[0]).outputs[0])


@pytest.mark.slow
def test_with_fp8_weights(rigs):
    rig = rigs("broad.fp8", "float32")
    answers = generate(rig, k=2, rows=2)
    check_rescoring(rig, answers, blocks=1)
    check_continuing(rig, answers[0])


@pytest.mark.slow
def test_on_a_mesh(checkpoint):
    rig = Rig(checkpoint("broad"), tensor_parallel_size=4, max_num_seqs=3)
    answers = generate(rig, k=3, rows=3)
    check_rescoring(rig, answers, blocks=2)
    check_continuing(rig, answers[0])


def test_only_the_outputs_logprobs_are_ever_processed(rig, llm, monkeypatch):
    one = job(20, temperature=0.5, top_k=4, prompt_logprobs=0)
    (raw,) = llm.generate(one.ids, one.params)
    monkeypatch.setattr(rig.engine, "_processed_logprobs", True)
    (processed,) = llm.generate(one.ids, one.params)
    tokens = processed.outputs[0].token_ids
    assert tokens == raw.outputs[0].token_ids
    assert processed.prompt_logprobs == raw.prompt_logprobs
    (scored,) = llm.score(as_prompts(one.prompt + tokens))
    assert bits(scored[20:]) == bits(chosen_logprobs(raw.outputs[0]))

    logits = llm.logits(one.prompt + tokens)[19:-1] / 0.5
    logits[logits < np.sort(logits)[:, -4, None]] = -np.inf
    expected = log_softmax(logits, axis=1)[np.arange(len(tokens)), tokens]
    np.testing.assert_allclose(chosen_logprobs(processed.outputs[0]), expected, atol=1e-5)


def test_score_takes_every_allowed_length_and_more_prompts_than_slots(llm):
    lengths = [1, 2, 63, 64, 65, 129, LIMIT - 1, LIMIT] * 3
    tokens = job(LIMIT).prompt
    logprobs = log_softmax(llm.logits(tokens), axis=1)
    expected = [np.nan, *logprobs[np.arange(LIMIT - 1), tokens[1:]]]
    scores = llm.score(as_prompts(*(tokens[:length] for length in lengths)))
    np.testing.assert_allclose(scores[-1], expected, atol=1e-5)
    for length, scored in zip(lengths, scores, strict=True):
        assert scored.dtype == np.float32
        assert bits(scored) == bits(scores[-1][:length])


def test_score_takes_text_and_arrays_and_needs_no_program_of_its_own(rig, llm):
    llm.generate("abcd", job(1, prompt_logprobs=0).params)
    ids = np.array(llm.tokenize("xy and ab"))
    with compilations() as events:
        (alone,) = llm.score("xy and ab")
        _, of_ids = llm.score(["cd", *as_prompts(ids)])
    assert not events
    assert bits(alone) == bits(of_ids)
    assert len(alone) == len(ids)
    assert llm.score([]) == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([1, 2], "a prompt must be a str or"),
        (*as_prompts([VOCAB]), "a token id in this vocabulary"),
        (*as_prompts([1] * (LIMIT + 1)), f"the prompt has {LIMIT + 1} tokens"),
    ],
)
def test_score_names_a_bad_prompt_before_anything_runs(rig, prompt, message):
    with (
        mock.patch.object(rig.runner, "run", side_effect=AssertionError),
        pytest.raises(InputError, match=f"prompt 1: {message}"),
    ):
        rig.llm.score(["ab", prompt])


def test_score_waits_for_an_idle_engine(llm):
    llm.add_request("queued", "ab")
    with pytest.raises(RuntimeError, match="unfinished"):
        llm.score("ab")
    assert llm.abort_request("queued")


def test_score_names_the_first_position_whose_logits_are_not_finite(rigs, tmp_path):
    """It has the shapes of `rig`, and so shares its programs."""
    tensors = random_tensors(CONFIGS["qwen3_next"])
    tensors["model.embed_tokens.weight"][VOCAB - 1] = np.nan
    rig = Rig(write_checkpoint(tmp_path, CONFIGS["qwen3_next"], tensors), dtype="float32")
    good = job(90).prompt
    with scoring_in_steps_of(rig, 8):
        with pytest.raises(FloatingPointError, match="prompt 1: the logits for position 71 are"):
            rig.llm.score(as_prompts(good, [*good[:70], VOCAB - 1, *good[71:]]))
        for scored in rig.llm.score(as_prompts(good, [*good, VOCAB - 1])):
            assert np.isfinite(scored[1:]).all()


@pytest.mark.parametrize(("scored_tokens", "cached_tokens"), [(50, 128), (LIMIT, 0)])
def test_score_evicts_from_the_prefix_cache_only_for_want_of_pages(
    rig, llm, scored_tokens, cached_tokens
):
    one = job(130)
    rig.check([one], pages=6, snapshots=4)
    llm.score(job(scored_tokens).ids)
    rig.add("again", one)
    rig.finish()
    assert rig.latest["again"].num_cached_tokens == cached_tokens
