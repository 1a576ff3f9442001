"""Every rule holds at every position of a window, and tokens have the right distribution."""

import math
from collections import Counter
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from mtp_jax import SamplingParams
from mtp_jax.engine.request import sample_seed
from mtp_jax.limits import BLOCK
from mtp_jax.ops.draw import DrawParams, draw
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.noise import gumbel, gumbel_bound
from mtp_jax.ops.quick_draw import quick_draw
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.sample import sample
from testkit.rig import Job, Rig, job, varied
from testkit.tiny import END_OF_TEXT, TURN_END

sample_rows = jax.jit(partial(sample, kernels=Kernels()))
noise = jax.jit(gumbel, static_argnums=2)


def reference_logprobs(logits, params, prompt, emitted, ends=()):
    """The log-probabilities to sample from, by sorting and summing in float64."""
    logits = logits.astype(float)
    counts = np.bincount(emitted, minlength=len(logits))
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *emitted}:
        logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    if len(emitted) < params.min_tokens:
        logits[list(ends)] = -np.inf
    logits /= params.temperature
    logits[softmax(logits) < params.min_p * softmax(logits).max()] = -np.inf
    if params.top_k > 0:
        logits[logits < np.sort(logits)[::-1][: params.top_k][-1]] = -np.inf
    if params.top_p < 1:
        ordered = np.sort(logits)[::-1]
        logits[logits < ordered[(softmax(ordered).cumsum() < params.top_p).sum()]] = -np.inf
    return log_softmax(logits)


@given(
    salt=st.integers(0, 1000),
    tied=st.booleans(),
    params=st.builds(
        SamplingParams,
        temperature=st.sampled_from([0.3, 1.0, 2.0]),
        top_k=st.sampled_from([-1, 0, 1, 3, 15, 16, 99]),
        top_p=st.sampled_from([1e-6, 0.31, 0.87, 1.0]),
        min_p=st.sampled_from([0.0, 0.07, 1.0]),
        presence_penalty=st.sampled_from([0.0, 1.5]),
        frequency_penalty=st.sampled_from([0.0, -0.75]),
        repetition_penalty=st.sampled_from([1.0, 2.0, 0.5]),
        logit_bias=st.sampled_from([None, {2: 3.0, 5: -math.inf}]),
        min_tokens=st.integers(0, 5),
        logprobs=st.just(16),
    ),
)
def test_a_draw_is_the_argmax_of_processed_logits_plus_noise(salt, tied, params):
    logits = np.random.default_rng(salt).normal(0, 2, 16).astype(np.float32)
    logits = logits.round() if tied else logits
    prompt = [1, 2]
    drafts = [3, 2, 3, 7]
    samplers = jax.tree.map(lambda x: x[None], Sampler.of(params, salt, prompt, [4], 16, True))
    row = [np.array([value]) for value in (logits, 0, len(prompt) + 3, drafts, 3, True)]
    scores = jax.device_get(sample_rows(samplers, *row))
    expected = reference_logprobs(logits, params, prompt, drafts[:3], ends=[4])
    np.testing.assert_allclose(scores.top_logprobs[0], expected[scores.top_tokens[0]], atol=2e-5)
    assert scores.token[0] == (expected + noise(samplers.seed[0], 5, 16)).argmax()


@settings(max_examples=150)
@given(
    salt=st.integers(0, 1000),
    grain=st.sampled_from([1e-4, 0.5, 4.0]),
    params=st.builds(
        SamplingParams,
        temperature=st.sampled_from([0.2, 1.0, 5.0]),
        top_k=st.sampled_from([0, 0, 1, 20, 63, 64, 65, 300]),
        top_p=st.sampled_from([0.05, 0.5, 0.95, 1.0]),
        min_p=st.sampled_from([0.0, 0.02]),
        logprobs=st.just(20),
    ),
)
def test_a_draw_among_the_top_tokens_is_the_draw_among_all(salt, grain, params):
    """Coarse logits tie across the edge of the candidates."""
    logits = (np.random.default_rng(salt).normal(0, 2, 9000) / grain).round().astype("f4") * grain
    samplers = jax.tree.map(lambda x: x[None], Sampler.of(params, salt, [1], [], 9000, True))
    scores = sample_rows(samplers, *(np.array([x]) for x in (logits, 0, 5, [0], 0, True)))
    expected = reference_logprobs(logits, params, [1], np.array([], int))
    np.testing.assert_allclose(scores.top_logprobs[0], np.sort(expected)[:-21:-1], atol=1e-4)
    assert scores.token[0] == (expected + noise(samplers.seed[0], 5, 9000)).argmax()


@pytest.mark.parametrize("vocab", [100, 9000])
def test_the_quick_draw_is_the_reference_draw(vocab):
    """The logits are flat, so that top-p drops many a winner. Some are tied or banned."""
    rng = np.random.default_rng(vocab)
    rows = 600
    logits = rng.normal(0, rng.choice([0, 0.3, 2], (rows, 1)), (rows, vocab)).astype(np.float32)
    logits[::3] = logits[::3].round(1)
    logits[::4, rng.random(vocab) < 0.3] = -np.inf
    logits -= logits.max(1, keepdims=True)
    params = DrawParams(
        sampled=np.ones(rows, bool),
        top_k=rng.choice([0, 0, 90], rows).astype(np.int32),
        top_p=rng.choice([0.02, 0.3, 0.9, 1], rows).astype(np.float32),
        seed=rng.integers(2**32, size=(rows, 2), dtype=np.uint32),
        position=np.arange(rows, dtype=np.int32),
    )
    needed = np.arange(rows) % 2 == 0
    thresholds, tokens = jax.lax.map(lambda row: quick_draw(*row), (logits, params, needed))
    expected = jax.jit(draw)(logits, params)
    np.testing.assert_array_equal(thresholds[needed], expected[0][needed])
    np.testing.assert_array_equal(tokens, expected[1])


def test_the_bound_is_never_below_the_noise():
    seed = np.array([3, 2**32 - 1], np.uint32)
    bound = jax.jit(gumbel_bound, static_argnums=2)
    for position in range(40):  # So many tokens reach the far tail.
        assert (bound(seed, position, 248320) >= noise(seed, position, 248320)).all()


def test_the_noise_is_jaxs_own_for_all_tokens_and_for_some():
    seed = np.array([3, 2**32 - 1], np.uint32)
    some = np.arange(64) * 3941
    key = jax.random.fold_in(jax.random.wrap_key_data(seed), 9)
    expected = np.asarray(jax.random.gumbel(key, (248320,), mode="high"))
    np.testing.assert_array_equal(noise(seed, 9, 248320), expected)
    np.testing.assert_array_equal(noise(seed, 9, 248320, some), expected[some])


def test_stored_seeds_keep_their_meaning():
    """These values were released. Changing one would change what users' seeds generate."""
    seeds = [np.array(words, np.uint32) for words in [(0, 7), (1, 7)]]
    draws = [[int(noise(seed, at, 248320).argmax()) for at in (1, 2)] for seed in seeds]
    assert draws == [[232299, 92032], [175525, 95360]]
    assert [sample_seed(7, index) for index in range(3)] == [
        7,
        4437621911717437240,
        7579910184600955082,
    ]


def test_all_64_bits_of_a_seed_count(rig):
    outs = rig.check([job(5, seed=seed) for seed in (7, 7 + 2**32, 7 + 2**63, -7)], k=2)
    assert len({tuple(out.token_ids) for out in outs}) == 4


def test_a_seed_means_the_same_in_any_slot_and_after_a_restart(rig):
    same = job(9)
    other = job(20)
    first, *_ = rig.check([same, other, same, same], varied(2), k=2)
    assert Rig(rig.folder, dtype="float32").check([same], k=3) == [first]


def test_each_sample_is_reproduced_alone_by_its_reported_seed(rig):
    several = job(9, n=3, seed=None)
    rig.reset(k=2)
    (result,), (again,) = (rig.llm.generate(several.ids, several.params) for _ in range(2))
    assert len({tuple(out.token_ids) for out in result.outputs + again.outputs}) == 6
    assert [out.index for out in result.outputs] == [0, 1, 2]
    for out in result.outputs:
        (alone,) = rig.reference(job(9, seed=out.seed)).outputs
        assert (alone.token_ids, alone.logprobs) == (out.token_ids, out.logprobs)


@pytest.mark.parametrize("length", [1, 2, *(n * BLOCK + d for n in (1, 2, 4) for d in (-1, 0, 1))])
def test_prompt_logprobs_are_the_same_with_drafts_and_any_budget(rig, length):
    one = job(length, prompt_logprobs=2, max_tokens=4)
    rig.check([job(3), one], k=2, blocks=8)
    first, *entries = rig.latest["1"].prompt_logprobs
    assert first is None
    scored = [entry[token].logprob for entry, token in zip(entries, one.prompt[1:], strict=True)]
    expected = log_softmax(rig.llm.logits(one.prompt), axis=1)[range(length - 1), one.prompt[1:]]
    np.testing.assert_allclose(scored, expected, atol=1e-5)


RULES = {
    "presence": {"presence_penalty": 2.0},
    "frequency": {"frequency_penalty": 1.0},
    "repetition": {"repetition_penalty": 1.4},
    "min_p": {"min_p": 0.3},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.6},
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("script", ["right", "one token again and again"])
def test_a_rule_holds_at_every_position_of_a_window(rig, monkeypatch, rule, script):
    """Each position counts the drafts before it, and rejected drafts leave no count behind."""
    monkeypatch.setattr(rig.engine, "_processed_logprobs", True)
    one = job(6, salt=99, logit_bias={65: 7.0}, max_tokens=30, trace=True, **RULES[rule])
    rig.begin([one], k=3)
    rig.add("only", one, 3)
    if script != "right":
        rig.script(lambda sample: [65] * 3)
    rig.finish()
    (out,) = rig.latest["only"].outputs
    assert any(step.accepted for step in out.steps)
    for at, logits in enumerate(rig.llm.logits(one.prompt + out.token_ids)[5:-1]):
        expected = reference_logprobs(
            logits, one.params, one.prompt, np.array(out.token_ids[:at], int)
        )
        reported = [entry.logprob for entry in out.logprobs[at].values()]
        np.testing.assert_allclose(reported, expected[list(out.logprobs[at])], atol=1e-3)


def test_a_banned_token_never_appears_however_it_is_drafted(rig):
    free = job(6, temperature=0)
    tokens = rig.reference(free).outputs[0].token_ids
    for banned in tokens[:5]:
        one = free.having(logit_bias={banned: -math.inf})
        rig.begin([one], k=3)
        rig.add("only", one)
        rig.script(lambda sample: (tokens + tokens)[len(sample.token_ids) :][:3])
        rig.finish()
        assert banned not in rig.latest["only"].outputs[0].token_ids


@pytest.mark.parametrize("least", range(7))
@pytest.mark.parametrize("end", [TURN_END, 65])
def test_min_tokens_ends_mid_window(rig, least, end):
    one = job(6, logit_bias={end: 50}, min_tokens=least, ignore_eos=False, stop_token_ids=[65])
    (out,) = rig.check([one], 3, k=3)
    assert out.token_ids[least:] == [end]
    assert not {TURN_END, END_OF_TEXT, 65} & set(out.token_ids[:least])


ALLOWED = [10, 20, 30, 40]
DRAWS = 1600
FOUR_TOKENS = Job(
    [1, 2, 3],
    SamplingParams(
        n=DRAWS, max_tokens=3, temperature=3.0, seed=0, logit_bias=dict.fromkeys(ALLOWED, 200)
    ),
)


def next_token_odds(rig):
    """From each answer so far to the target's distribution over the four tokens."""
    answers = [answer for size in range(3) for answer in product(ALLOWED, repeat=size)]
    logits = (rig.llm.logits([*FOUR_TOKENS.prompt, *answer])[-1, ALLOWED] for answer in answers)
    return {a: softmax(row.astype(float) / 3.0) for a, row in zip(answers, logits, strict=True)}


def fit(answers, odds):
    """The p-value of two chi-squared tests: over the 64 answers, and over all tokens pooled."""
    counts = Counter(map(tuple, answers))
    possible = list(product(ALLOWED, repeat=3))
    expected = [
        DRAWS * math.prod(odds[answer[:at]][ALLOWED.index(answer[at])] for at in range(3))
        for answer in possible
    ]
    whole = chisquare([counts[answer] for answer in possible], expected)
    tokens = Counter(token for answer in answers for token in answer)
    due = sum(odds[tuple(answer[:at])] for answer in answers for at in range(3))
    return 2 * min(whole.pvalue, chisquare([tokens[token] for token in ALLOWED], due).pvalue)


@pytest.mark.slow
def test_sampled_answers_follow_the_targets_distribution(rig):
    """The drafter is the random head: a poor one, which the shared noise makes right at times."""
    rig.reset(k=2, blocks=8)
    (result,) = rig.llm.generate(FOUR_TOKENS.ids, FOUR_TOKENS.having(trace=True).params)
    assert 0.3 < np.mean([out.steps[0].accepted > 0 for out in result.outputs]) < 0.95
    assert fit([out.token_ids for out in result.outputs], next_token_odds(rig)) > 0.01


def test_the_same_test_catches_a_ratio_test_that_shares_its_noise(rig):
    odds = next_token_odds(rig)
    rng = np.random.default_rng(0)
    drafter = [0.15, 0.83, 0.01, 0.01]

    def broken(answer):
        target = odds[answer]
        noise = rng.gumbel(size=4)
        choice = (np.log(drafter) + noise).argmax()
        if rng.random() > target[choice] / drafter[choice]:
            choice = (np.maximum(target - drafter, 0) * np.exp(noise)).argmax()
        return (*answer, ALLOWED[choice])

    assert fit([broken(broken(broken(()))) for _ in range(DRAWS)], odds) < 0.01
