"""The Pallas kernels. Without a GPU they run in the interpreter, with race detection."""

import os
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, InputError, Policy, SamplingParams
from mtp_jax.engine.kernel_cases import start_up_cases
from mtp_jax.engine.kernel_selection import vetted
from mtp_jax.limits import BLOCK
from mtp_jax.llm import engine_of
from mtp_jax.ops import COMPILER_OPTIONS, Numerics, noise
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.selfcheck import cases, checks
from mtp_jax.quant import LayerIndex
from mtp_jax.quant.fp8 import FP8
from mtp_jax.quant.storage import stored_dtype
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.sample import sample
from testkit.kernels import GPU, KERNELS, PALLAS_CASES, ROUNDED
from testkit.rig import Rig, chosen_logprobs, job, varied
from testkit.rl import assert_on_policy
from testkit.tiny import CONFIGS, write_checkpoint

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("numpy_callbacks")]


@pytest.mark.parametrize("recipe", PALLAS_CASES, ids=lambda recipe: recipe.func.__name__)
def test_a_kernel_matches_its_reference(recipe):
    assert checks.check(recipe(), KERNELS).fault is None


def test_a_linear_may_read_only_its_first_rows():
    x, weight = jax.device_put(cases.linear_case(3, (256, 128), "bfloat16", ROUNDED).arrays)
    first = KERNELS.linear(x, weight, ROUNDED, 70)
    whole = Kernels().linear(x, weight, ROUNDED)
    np.testing.assert_allclose(first, whole[:, :70], atol=1e-4)


def test_the_kernels_noise_is_that_of_stored_seeds():
    from mtp_jax.ops.pallas.draw import gumbel

    seed = jnp.array([3, 2**32 - 1], jnp.uint32)
    ours = jax.jit(gumbel, static_argnums=2)(tuple(seed), np.int32(9), 248320, np.arange(248320))
    np.testing.assert_allclose(ours, noise.gumbel(seed, jnp.int32(9), 248320), rtol=2e-7, atol=3e-7)


@pytest.mark.parametrize(
    ("top_k", "top_p", "grain"), [(1, 1, 4), (17, 1e-30, 1e-3), (40, 0.5, 1e-3), (2500, 0.999, 1)]
)
def test_the_sampler_through_the_kernels_draws_what_a_cpu_draws(top_k, top_p, grain):
    """The second row has fewer finite logits than its top-k, and the third is greedy."""
    usual = SamplingParams(top_k=top_k, top_p=top_p, logprobs=20, frequency_penalty=2.0)
    few = replace(usual, logit_bias=dict.fromkeys(range(9, 2600), -np.inf))
    each = [
        Sampler.of(params, seed, [1], [2], 2600, processed_logprobs=True)
        for seed, params in enumerate([usual, few, replace(usual, temperature=0)])
    ]
    samplers = jax.tree.map(lambda *xs: np.stack(xs), *each)
    logits = np.round(cases.noise((3, 2600), spread=2) / grain) * np.float32(grain)
    rows = np.arange(3)
    work = samplers, logits, rows, rows, logits.argmax(1)[:, None], rows * 0 + 1, rows >= 0
    ours, right = (jax.jit(partial(sample, kernels=one))(*work) for one in (KERNELS, Kernels()))
    listed = np.isfinite(right.top_logprobs)
    np.testing.assert_array_equal([ours.token, ours.rank], [right.token, right.rank])
    np.testing.assert_array_equal(ours.top_tokens[listed], right.top_tokens[listed])
    np.testing.assert_allclose(ours.top_logprobs, right.top_logprobs, atol=1e-5)


@pytest.mark.parametrize("splits", [1, 3, 33])
def test_prefill_walks_through_the_pages_split_by_split(splits):
    from mtp_jax.ops.pallas.attention_work import page_at

    steps = np.arange(200, dtype=np.int32)
    walk = jax.vmap(partial(page_at, splits=splits), (0, None))
    for count, pages in enumerate(np.asarray(jax.jit(jax.vmap(walk, (None, 0)))(steps, steps))):
        assert pages[:count].tolist() == sorted(range(count), key=lambda page: page % splits)


@pytest.mark.usefixtures("ordered_sums")
@pytest.mark.parametrize(
    ("width", "exact"),
    [
        (256, False),
        pytest.param(64, False, marks=pytest.mark.thorough),
        pytest.param(128, False, marks=pytest.mark.thorough),
        pytest.param(256, True, marks=pytest.mark.thorough),
        pytest.param(192, True, marks=pytest.mark.thorough),
    ],
)
def test_attention_has_the_same_bits_in_prefill_and_decode(monkeypatch, capsys, width, exact):
    """One sequence gives its KV splits a second turn. The other's window opens a new split."""
    monkeypatch.setattr("mtp_jax.ops.pallas.attention_work.split_count", lambda *_: 3)
    layer = LayerIndex.of(1)
    tables = np.int32([range(9, 0, -1), [10, 11, 12, *[0] * 6]])
    pools = cases.noise((2, 13, 2, 1, BLOCK, width), np.float32 if exact else jnp.bfloat16)
    pools[:, [0, 1, 11, 12]] = pools[:, :, 0] = np.nan
    weights = cases.noise((2, width), spread=0.3)
    inputs = cases.noise((9 * BLOCK, 6, width))
    angles = cases.noise((9 * BLOCK, width // 8), spread=3)

    def attend(kernels, pools, size, rows):
        """A row is (sequence, start, length, how many of its tokens are not NaN)."""
        sequences, starts, lengths, finite = np.int32(rows).T
        positions = (starts[:, None] + np.arange(size)).ravel()
        usable = (np.arange(size) < finite[:, None]).ravel()
        q, k, v = np.split(np.where(usable[:, None, None], inputs[positions], np.nan), [4, 5], 1)
        x = Heads(q.reshape(-1, 2, 2 * width), k, v)
        turns = np.stack([np.cos(angles[positions]), np.sin(angles[positions])], axis=1)
        gates = AttentionGates(*weights, turns, 1e-6)
        pages = Pages(*pools.view(stored_dtype(pools.dtype)))
        arrays = jax.device_put((pages, layer, gates, x, tables[sequences], starts, lengths))
        step = partial(kernels.attention_step, first=0, numerics=Numerics(exact))
        pages, out = jax.device_get(jax.jit(step, compiler_options=COMPILER_OPTIONS)(*arrays))
        by_position = dict(zip(positions[usable], out[usable], strict=True))
        return np.stack([pages.keys, pages.values]).view(pools.dtype), by_position

    before = pools
    pools, prefill = attend(
        KERNELS, pools, BLOCK, [(0, 512, 4, 4), (1, 64, 64, 64), (1, 128, 2, 2)]
    )
    changed = (pools.view(np.uint8) != before.view(np.uint8)).any(axis=(0, 3, 4, 5))
    assert np.argwhere(changed).tolist() == [[1, 1], [11, 1], [12, 1]]
    windows = [(0, 512, 5, 4), (1, 126, 5, 4)]
    _, decode = attend(KERNELS, pools, 5, windows)
    _, expected = attend(Kernels(), pools, 5, windows)
    assert checks.RACE not in capsys.readouterr().out
    for position, out in decode.items():
        assert out.tobytes() == prefill[position].tobytes(), position
        np.testing.assert_allclose(
            out, expected[position], atol=1e-5 if exact else 5e-3, equal_nan=False
        )


@pytest.mark.skipif(GPU, reason="only the interpreter sees races")
def test_a_race_is_caught_though_the_result_is_correct(monkeypatch):
    from mtp_jax.ops.pallas import matmul, mosaic

    def both_write(out):
        out[0] = 1.0

    def racing(x, weight, numerics, outputs, linear=matmul.linear, **how):
        one = mosaic.launch(both_write, mosaic.floats(1), {"program": 2}, **how)()
        return linear(x * one, weight, numerics, outputs, **how)

    monkeypatch.setattr(matmul, "linear", racing)
    fault = checks.check(cases.linear_case(2, (64, 64), FP8, ROUNDED), KERNELS).fault
    assert "race" in fault.lower()


def generated_and_rescored(folder, jobs, k, **options):
    """Generate through the kernels, and check that the answers score the same as part of a prompt.

    Return the outputs and XLA's, from which the drafts are scripted so that some are accepted.
    """
    options |= {"max_num_seqs": len(jobs), "max_num_batched_tokens": 2 * BLOCK}
    xla, pallas = (Rig(folder, kernels=kernels, **options) for kernels in ("xla", "pallas"))
    pallas.references = {repr(one): xla.reference(one) for one in jobs}
    names = [str(index) for index in range(len(jobs))]
    with pallas.runner.padded():
        pallas.reset(k=k, slots=len(jobs), blocks=2)
        for name, one in zip(names, jobs, strict=True):
            pallas.add(name, one, varied(k) if k else None)
        pallas.finish(but=names)
        outs = [pallas.latest[name].outputs[0] for name in names]
        whole = [one.prompt + out.token_ids for one, out in zip(jobs, outs, strict=True)]
        rescored = pallas.llm.score([{"prompt_token_ids": ids} for ids in whole], use_tqdm=False)
    for one, out, scores in zip(jobs, outs, rescored, strict=True):
        assert scores[len(one.prompt) :].tolist() == chosen_logprobs(out)
    assert not k or any(pallas.llm.stats().accepted_by_position)
    return outs, [xla.reference(one).outputs[0] for one in jobs]


@pytest.mark.usefixtures("ordered_sums")
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("for_kernels.fp8", "bfloat16"),
        pytest.param("for_kernels.fp8", "float32", marks=pytest.mark.thorough),
        pytest.param("llama_for_kernels", "bfloat16", marks=pytest.mark.thorough),
    ],
)
def test_generating_through_the_kernels_keeps_the_promise(checkpoint, capsys, kind, dtype):
    """The edge of the first block is that of a KV split too."""
    jobs = [job(3, max_tokens=6, top_k=9), job(62, max_tokens=6, temperature=0)]
    outs, expected = generated_and_rescored(checkpoint(kind), jobs, 2, dtype=dtype)
    assert checks.RACE not in capsys.readouterr().out
    assert [out.token_ids for out in outs] == [out.token_ids for out in expected]
    totals = [out.cumulative_logprob for out in expected]
    rounding = 1e-3 if dtype == "float32" else 0.1
    assert [out.cumulative_logprob for out in outs] == pytest.approx(totals, abs=rounding)
    assert [out.cumulative_logprob for out in outs] != totals  # The kernels sum in their own order.


@pytest.mark.thorough
@pytest.mark.usefixtures("ordered_sums")
@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dense", [[0, 1], []], ids=["dense", "moe"])
def test_a_long_sequence_is_rescored_with_the_same_bits(tmp_path, capsys, dense, dtype, k):
    """The answer crosses the edge of a block, in the fifth KV split."""
    folder = write_checkpoint(tmp_path, CONFIGS["for_kernels"] | {"mlp_only_layers": dense})
    jobs = [job(5 * BLOCK - 3, max_tokens=8)]
    generated_and_rescored(folder, jobs, k, dtype=dtype, max_model_len=6 * BLOCK)
    assert checks.RACE not in capsys.readouterr().out


GENERATE = "generate Hello --raw --max-tokens 3 --top-k 5 --seed 1 --num-speculative-tokens 1"
BENCH = "bench --batch-sizes 1 -k 1 --prefill-tokens 8 --context 2 --steps 1 --repeats 1"


@pytest.mark.parametrize(
    ("command", "operations"),
    [
        pytest.param(GENERATE, frozenset({"add_norm", "shortlist_linear"}), id="two_kernels"),
        pytest.param(GENERATE, OPERATIONS, id="generate", marks=pytest.mark.thorough),
        pytest.param(BENCH, OPERATIONS, id="bench", marks=pytest.mark.thorough),
    ],
)
def test_the_commands_run_through_the_kernels(run, checkpoint, monkeypatch, command, operations):
    """Interpreting every kernel is slow, so CI leaves most operations to their references."""
    monkeypatch.setattr("mtp_jax.engine.kernel_selection.OPERATIONS", operations)
    shortlist = '{"draft_vocab_size": 100, "num_speculative_tokens": 1}'
    flags = "--kernels", "pallas", "--max-model-len", 64, "--speculative-config", shortlist
    code, out, err = run(*command.split(), "--model", checkpoint("for_kernels.fp8"), *flags)
    assert code == 0, err
    assert "kernels: pallas" in out or "3 tokens" in err
    assert checks.RACE not in out


@pytest.mark.skipif(GPU, reason="on a GPU they would compile")
def test_kernels_that_do_not_compile_are_refused_unless_the_model_only_scores(checkpoint):
    footprint = engine_of(LLM(checkpoint("for_kernels.fp8"))).capacity.footprint
    compiled = replace(KERNELS, gpu=True)
    with pytest.raises(InputError, match=r"failed to compile.*kernels='xla'"):
        vetted(compiled, start_up_cases(footprint))
    with pytest.warns(UserWarning, match="failed to compile.*slower") as warnings:
        kernels = vetted(compiled, start_up_cases(footprint), promise=False)
    warned_of = OPERATIONS - {"routed_experts", "paged_attention"}  # Only the oracle runs these.
    assert (kernels, len(warnings)) == (Kernels(gpu=True), len(warned_of))


@pytest.mark.thorough
def test_a_policy_has_the_bits_of_the_kernels(checkpoint, ordered_sums):
    """A step takes a minute in the interpreter, so $STEPS asks for more than one."""
    sizes = {"max_model_len": BLOCK, "max_num_seqs": 2, "max_num_batched_tokens": BLOCK}
    llm = LLM(checkpoint("for_kernels"), kernels="pallas", num_speculative_tokens=3, **sizes)
    steps = int(os.environ.get("STEPS", 1))
    assert_on_policy(llm, Policy(llm, lora_rank=2), steps, lengths=(3, 9), answer=2)
