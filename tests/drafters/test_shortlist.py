"""Drafting from a part of the vocabulary."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import LLM, MtpDrafter, Observed
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.drafters.drafting import ROUGH_OUTPUT
from mtp_jax.drafters.shortlist import REMEMBERED, ShortlistDrafter
from mtp_jax.engine.compiler import Program
from mtp_jax.engine.options import Options
from mtp_jax.llm import engine_of
from mtp_jax.ops import Numerics, dense
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native.rough_logits import rough_copy, rough_logits
from mtp_jax.ops.selfcheck import cases
from mtp_jax.quant import dequantize, one_layer
from mtp_jax.quant.fp8 import FP8
from mtp_jax.quant.storage import size_in_bytes
from testkit import PUBLISHED
from testkit.kernels import require_the_kernels
from testkit.rig import Job, Rig, job

SIZE = 100


@jax.jit
def observe(state, tokens, count):
    seen = Observed(tokens[None], jnp.zeros((1, len(tokens), 1)), jnp.zeros_like(count), count)
    return ShortlistDrafter(SIZE).observe(None, state, seen)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 99),
    counts=st.lists(st.integers(0, 64), min_size=10, max_size=30),
    vocab=st.sampled_from([SIZE + 9, SIZE + REMEMBERED + 9, 600, 2000]),
)
def test_its_state_is_that_of_a_token_at_a_time_however_they_come(seed, counts, vocab):
    """With a few more rare tokens than it remembers, some return just as they are forgotten."""
    state = jax.tree.map(lambda x: x[None], ShortlistDrafter(SIZE).initial_state(vocab, 1))
    rng = np.random.default_rng(seed)
    latest = [0] * REMEMBERED
    missed = state.missed[0].tolist()
    for count in counts:
        width = 9 if count <= 9 else 64
        tokens = rng.integers(vocab, size=width) * (np.arange(width) < count)
        state = observe(state, tokens, np.array([count]))
        for token in tokens[:count].tolist():
            missed = [*missed[1:], token >= SIZE and token not in latest]
            if token >= SIZE:
                latest = [*(x for x in latest if x != token), token][-REMEMBERED:]
        assert (state.tokens[0].tolist(), state.missed[0].tolist()) == (latest, missed)


@pytest.mark.parametrize("kind", ["bfloat16", FP8])
@pytest.mark.parametrize("kernels", [Kernels(), Kernels(gpu=True)])
def test_some_rows_of_a_matrix_give_what_all_of_it_gives(kind, kernels):
    numerics = Numerics(exact=True)
    x, layered = cases.linear_case(3, (384, 128), kind, numerics).arrays
    weight = jax.jit(one_layer)(layered)
    whole = np.asarray(dequantize(weight), float)
    tokens = np.array([[0, 383], [129, 5]])
    first = jax.jit(lambda x, weight: kernels.linear(x, weight, numerics, 130))(x, weight)
    np.testing.assert_allclose(first, x @ whole[:130].T, atol=1e-4)
    np.testing.assert_allclose(jax.jit(dense.look_up)(weight, tokens), whole[tokens])


def test_it_is_the_default_only_where_it_saves_much():
    config = read_config(PUBLISHED / "Qwen3.5-0.8B")

    def size(**options):
        return getattr(Options(**options).drafting(config).drafter, "size", None)

    assert [size(tensor_parallel_size=n) for n in (1, 2, 4)] == [32768, 32768, None]
    assert size(drafter=MtpDrafter()) is size(speculative_config={"draft_vocab_size": 0}) is None
    assert size(speculative_config={"draft_vocab_size": 999}) == 999
    config = replace(config, vocab_size=49152)
    assert [size(tensor_parallel_size=n) for n in (1, 2)] == [16384, None]


def test_rough_logits_are_near_and_the_largest_are_exact_in_any_batch():
    """The rows have much in common, as trained ones do."""
    require_the_kernels()
    matrix = (cases.noise((3000, 128)) + 5 * cases.noise((128,))).astype(jnp.bfloat16)
    x = cases.noise((4, 128))
    x[3, 5] = np.nan
    counts = np.int32([3000, 700, 3, 3000])
    run = jax.jit(rough_logits)
    logits = np.asarray(run(x, counts, matrix, rough_copy(matrix)))
    exact = x @ matrix.astype(np.float32).T
    for row, count in enumerate(counts[:3]):
        best = exact[row, :count].argsort()[-40:]
        np.testing.assert_allclose(logits[row, best], exact[row, best], atol=1e-3)
        errors = logits[row, :count] - exact[row, :count]
        assert np.sqrt(np.mean(errors**2)) < 0.12 * exact[row].std()
        assert (logits[row, count:] == -np.inf).all()
    assert np.isnan(logits[3]).all()
    np.testing.assert_array_equal(
        run(x[1:2], counts[1:2], matrix, rough_copy(matrix))[0], logits[1]
    )


def test_the_rough_copy_is_counted_and_follows_the_output_matrix(checkpoint):
    require_the_kernels()
    llm = LLM(checkpoint("for_kernels"), speculative_config={"draft_vocab_size": SIZE})
    engine = engine_of(llm)
    footprint = engine.capacity.footprint
    weights = engine._runner.weights
    assert size_in_bytes(weights) == footprint.weight_bytes
    new = cases.noise(footprint.weights[footprint.output_path].shape, jnp.bfloat16)
    llm.update_weights({"lm_head.weight": new})
    np.testing.assert_array_equal(weights[ROUGH_OUTPUT].codes, rough_copy(new).codes)
    assert "mtp_jax_rough_logits" in engine._runner.lower(Program(1, 1)).as_text()


@pytest.mark.parametrize(
    "devices",
    [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.thorough)],
)
def test_drafts_are_the_best_listed_tokens_until_too_many_are_missed(rig, padded, devices):
    options = {"dtype": "float32", "tensor_parallel_size": devices}
    plain = Rig(rig.folder, **options) if devices > 1 else rig
    short = Rig(rig.folder, speculative_config={"draft_vocab_size": SIZE}, **options)
    rare = list(range(150, 220))
    params = job(1, temperature=0, max_tokens=3, trace=True).params
    rng = np.random.default_rng(0)
    jobs = [Job(rare + tail, params) for tail in rng.integers(SIZE, size=(8, 190)).tolist()]
    jobs += [Job(rng.permutation(rare).tolist(), params) for _ in range(16)]
    for one in jobs:
        plain.reference(one)
    short.references = plain.references
    drafts = []
    unlisted = []
    outputs = short.check(jobs, k=1, blocks=8)
    plain.reset()
    for at, (one, out) in enumerate(zip(jobs, outputs, strict=True)):
        (logits,) = plain.llm.draft_logits(one.prompt + out.token_ids[:1], 1)
        listed = [*range(SIZE), *rare]
        drafts.append(listed[logits[listed].argmax()] if at < 8 else logits.argmax())
        unlisted.append(logits.argmax() not in listed)
    assert [out.steps[0].drafts[0] for out in outputs] == drafts
    assert [any(unlisted[:8]), any(unlisted[8:]), max(drafts[:8]) > SIZE] == [True] * 3

    # The drafts are the same whether decode or prefill made the drafter's state.
    first = job(60, max_tokens=135, trace=True)
    answer = plain.reference(first).outputs[0].token_ids
    second = Job(first.prompt + answer, first.having(max_tokens=30).params)
    plain.reference(second)
    cold = [short.check([one], k=1, blocks=8)[0] for one in (first, second)]
    short.reset(k=1, blocks=8, snapshots=4)
    short.add("first", first)
    short.step_until_tokens("first", 100)
    short.scheduler.preempt(short.sample("first"))
    short.finish()
    short.add("second", second)
    short.finish()
    assert [short.latest[name].outputs[0] for name in ("first", "second")] == cold
    assert short.latest["second"].num_cached_tokens == 192
