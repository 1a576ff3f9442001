"""The `xla_gpu` backend, and when it may stand in for the kernels. These tests need no GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

from mtp_jax import LLM, InputError, SamplingParams
from mtp_jax.engine import kernel_selection
from mtp_jax.engine.build import build_scorer
from mtp_jax.engine.kernel_cases import SMALL
from mtp_jax.engine.options import Options
from mtp_jax.limits import BLOCK
from mtp_jax.llm import engine_of
from mtp_jax.ops import Numerics, dense
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.logprobs import top_k
from mtp_jax.ops.pallas import architecture
from mtp_jax.ops.selfcheck import cases, checks, sampler_cases, step_cases
from mtp_jax.quant.fp8 import FP8
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.sample import sample
from testkit.faults import generated
from testkit.rig import Rig, job, varied

EXACT = Numerics(exact=True)
OFFER = "pass kernels='xla'"
DELTA = (1, 2, 16, 8)
CASES = [
    partial(cases.linear_case, 5, (200, 256), FP8, Numerics(exact=False)),
    partial(cases.experts_case, 150, 2, (5, 128, 64), FP8, EXACT),
    partial(cases.attention_case, 17 * BLOCK + 1, 3, (6, 2, 16), EXACT, first=1),
    partial(step_cases.attention_step_case, 140, BLOCK, (2, 1, 16), EXACT),
    partial(cases.delta_prefill_case, 3, DELTA, EXACT),
    partial(step_cases.delta_step_case, 3, 3, DELTA, EXACT),
    partial(step_cases.mixture_case, 9, Router(2, True), (5, 128, 64), FP8, EXACT),
    partial(step_cases.shortlist_case, 2, (512, 128), FP8, EXACT, whole=False),
    partial(sampler_cases.draw_case, 6, 3000),
    partial(sampler_cases.score_case, 3, 3000),
]
# Any other operation takes its cases from the registry.
CASES += [one for one in SMALL if one.func not in {own.func for own in CASES}]


@pytest.mark.parametrize("recipe", CASES, ids=lambda recipe: recipe.func.__name__)
def test_an_operation_matches_its_reference(recipe):
    assert checks.check(recipe(), Kernels(gpu=True)).fault is None


@pytest.mark.slow
def test_generating_on_this_backend_gives_the_references_tokens(rig):
    jobs = [job(70, top_p=0.9, top_k=9, prompt_logprobs=1), job(3, temperature=0), job(64)]
    expected = [rig.reference(one) for one in jobs]
    on_gpu = Rig(rig.folder, dtype="float32", max_num_seqs=4, max_num_batched_tokens=256)
    on_gpu.runner.setup = replace(on_gpu.runner.setup, kernels=Kernels(gpu=True))
    on_gpu.reset(k=2, slots=4, blocks=4)
    on_gpu.references = rig.references
    with on_gpu.runner.padded():
        for index, one in enumerate(jobs):
            on_gpu.add(str(index), one, varied(2))
        on_gpu.finish(but=["0", "1", "2"])
    for index, result in enumerate(expected):
        (ours,) = on_gpu.latest[str(index)].outputs
        (right,) = result.outputs
        assert ours.token_ids == right.token_ids
        assert ours.cumulative_logprob == pytest.approx(right.cumulative_logprob, abs=1e-3)


def test_sampling_all_rows_at_once_gives_the_same_bits_as_one_by_one():
    styles = [
        {"temperature": 0},
        {"top_k": 7},
        {"top_p": 0.6, "min_p": 0.01},
        {"presence_penalty": 1},
    ]
    each = [
        Sampler.of(SamplingParams(logprobs=3, **style), seed, [1], [2], 700, seed % 2 == 1)
        for seed, style in enumerate(styles)
    ]
    samplers = jax.tree.map(lambda *xs: np.stack(xs), *each)
    rows = np.arange(8)
    arguments = samplers, cases.noise((8, 700)), rows % 4, rows, rows[:, None], rows % 2, rows >= 0
    one_by_one, at_once = (
        jax.jit(partial(sample, kernels=Kernels(gpu=gpu)))(*arguments) for gpu in (False, True)
    )
    jax.tree.map(np.testing.assert_array_equal, one_by_one, at_once)


@pytest.mark.parametrize("vocab", [21, 5000])
def test_top_k_gives_the_tokens_of_a_full_sort(vocab):
    tied = np.round(cases.noise((vocab,)) * 2) + 100
    for x in (tied, np.where(np.arange(vocab) % 997 == 5, tied, -np.inf)):
        _, tokens = top_k(jax.device_put(x), 20)
        np.testing.assert_array_equal(tokens, np.argsort(-x, kind="stable")[:20])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out: out * 1.01, "differs from its reference by 1.0e-02"),
        (lambda out: out.at[1, 1].set(np.nan), "gave NaN"),
        (lambda out: out * (1 + 1e-6 * (len(out) > 1)), "different bits alone than in a batch"),
        (lambda out: 1 / 0, "failed to compile or run .ZeroDivisionError"),
    ],
)
def test_a_kernel_that_fails_its_check_is_refused(monkeypatch, fault, message):
    def linear(kernels, x, weight, numerics):
        out = dense.linear(x, weight, numerics)
        return fault(out) if kernels.pallas else out

    monkeypatch.setattr(Kernels, "linear", linear)
    work = [partial(cases.linear_case, 3, (64, 64), "bfloat16", EXACT)]
    with pytest.raises(InputError, match=f"linear kernel.*{message}.*{OFFER}"):
        kernel_selection.vetted(Kernels(OPERATIONS, gpu=True), work)


def plant(monkeypatch, operation, fault):
    """Make every kernel its reference, but pass the result of one of them through `fault`."""

    def replace_kernel(name, reference):
        def run(kernels, *arguments):
            result = reference(Kernels(), *arguments)
            return fault(result) if name == operation and name in kernels.pallas else result

        monkeypatch.setattr(Kernels, name, run)

    for name in OPERATIONS:
        replace_kernel(name, getattr(Kernels, name))


def nudged(result):
    return *result[:-1], result[-1] * np.float32(1 + 1e-6)


def in_the_layer_before(result):
    """Write the recurrent state where it belongs, and in another layer too."""
    state, *rest = result
    return state.at[:, 0].set(state[:, 1]), *rest


def with_a_wrong_snapshot(result):
    state, *rest = result
    return state.at[4].set(state[3]), *rest


@pytest.mark.parametrize(
    ("operation", "fault", "message"),
    [
        ("delta_prefill", nudged, "different bits in prefill than in decode"),
        ("delta_prefill", in_the_layer_before, "differs from its reference"),
        pytest.param(
            *("delta_step", with_a_wrong_snapshot, "differs from its reference"),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_deltanet_whose_prefill_and_decode_may_differ_is_refused(
    monkeypatch, operation, fault, message
):
    plant(monkeypatch, operation, fault)
    work = [recipe for recipe in CASES if recipe.func.__name__ == f"{operation}_case"]
    with pytest.raises(InputError, match=f"{operation} kernel.*{message}.*{OFFER}"):
        kernel_selection.vetted(Kernels(OPERATIONS, gpu=True), work)


def test_attention_that_differs_in_decode_falls_back_for_the_oracle(monkeypatch):
    plant(monkeypatch, "attention_step", lambda x: nudged(x) if len(x[1]) < BLOCK else x)
    work = [partial(step_cases.attention_step_case, 140, BLOCK, (2, 1, 16), EXACT)]
    with pytest.warns(UserWarning, match="different bits in prefill than in decode.*slower"):
        kernels = kernel_selection.vetted(Kernels(OPERATIONS, gpu=True), work, promise=False)
    assert str(kernels) == "pallas but for attention_step, paged_attention"


@pytest.fixture
def on_a_card(monkeypatch):
    """Only the choice of kernels sees the card, so whatever is chosen runs on the CPU."""

    def pretend(capability="9.0", version="0.11.2", **more):
        card = SimpleNamespace(
            platform="gpu", compute_capability=capability, device_kind="the card", **more
        )
        seen = SimpleNamespace(
            __version__=version, default_backend=lambda: "gpu", devices=lambda: [card]
        )
        monkeypatch.setattr(kernel_selection, "jax", seen)
        monkeypatch.setattr(architecture, "jax", seen)
        monkeypatch.setattr("mtp_jax.ops.native.build.looks_possible", lambda: False)

    return pretend


@pytest.mark.parametrize(
    ("machine", "kind", "cause"),
    [
        ({"version": "0.10.2"}, "for_kernels", "jax 0.11.2.*this is jax 0.10.2"),
        ({"version": "0.12.2"}, "for_kernels", "jax 0.11.2.*this is jax 0.12.2"),
        ({"capability": "7.5"}, "for_kernels", "sm_80 or later, not the card"),
        ({"capability": "gfx942"}, "for_kernels", "an NVIDIA GPU"),
        ({}, "qwen3_next", "DeltaNet heads of 128 x 128"),
        ({}, "qwen3", "a head_dim that is a multiple of 64"),
    ],
)
def test_a_card_that_cannot_keep_the_promise_scores_but_generates_only_if_told_to(
    on_a_card, checkpoint, run, machine, kind, cause
):
    on_a_card(**machine)
    with pytest.raises(InputError, match=f"{cause}.*{OFFER}"):
        LLM(checkpoint(kind))
    code, _, err = run("serve", checkpoint(kind), "--port", 0)
    assert (code, "--kernels xla" in err, err.count("\n")) == (2, True, 1)
    with pytest.warns(UserWarning, match="kernels='xla'.*may vary"):
        assert engine_of(LLM(checkpoint(kind), kernels="xla")).setup.kernels == Kernels(gpu=True)
    with pytest.warns(UserWarning, match=f"{cause}.*slower"):
        assert build_scorer(Options(checkpoint(kind))).setup.kernels == Kernels(gpu=True)


def test_an_engine_whose_start_up_check_fails_is_refused(on_a_card, checkpoint, monkeypatch):
    on_a_card()
    monkeypatch.setattr(kernel_selection, "check", lambda *_: SimpleNamespace(fault="has a race"))
    with pytest.raises(InputError, match=f"linear kernel has a race.*{OFFER}"):
        LLM(checkpoint("for_kernels"))


@pytest.mark.slow
def test_verify_runs_on_a_card_that_has_no_kernels(on_a_card, rig, judge):
    rows = generated(rig.llm, [job(9).prompt], SamplingParams(temperature=0, max_tokens=8))
    on_a_card("7.5")
    with pytest.warns(UserWarning, match="slower XLA backend"):
        assert judge(rows)["verdict"] == "exact"


@pytest.mark.parametrize(("capability", "kibibytes"), [("8.7", 163), ("10.3", 227), ("12.1", 99)])
def test_a_card_is_known_by_what_it_can_do(on_a_card, capability, kibibytes):
    on_a_card(capability, shared_memory_per_block_optin=kibibytes << 10)
    assert kernel_selection.machine_unsupported_reason() is None
    card = architecture.target()
    assert (card.name, card.shared_bytes) == (f"sm_{capability.replace('.', '')}", kibibytes << 10)
    assert (card.has_wgmma, card.has_tma) == (False, capability != "8.7")


def test_pallas_never_falls_back(checkpoint):
    with pytest.raises(
        ValueError, match=kernel_selection.machine_unsupported_reason() or "heads of 128 x 128"
    ):
        LLM(checkpoint("qwen3_5"), kernels="pallas")


def test_a_kernel_whose_bits_change_from_run_to_run_has_a_race(monkeypatch):
    turns = count()

    def rarely_off(out):
        return out * np.float32(1 + 1e-6 * (next(turns) == 7))

    def linear(kernels, x, weight, numerics):
        out = dense.linear(x, weight, numerics)
        if kernels.pallas:
            return io_callback(rarely_off, jax.ShapeDtypeStruct(out.shape, out.dtype), out)
        return out

    monkeypatch.setattr(Kernels, "linear", linear)
    case = cases.linear_case(3, (64, 64), "bfloat16", EXACT)
    assert (
        "20 runs, so it has a race"
        in checks.check(case, Kernels(OPERATIONS, gpu=True), runs=20).fault
    )


def test_repeated_runs_are_compared_on_the_device_and_only_where_they_are_live(monkeypatch):
    fetched = []
    turns = count()
    monkeypatch.setattr(
        jax, "device_get", lambda x, get=jax.device_get: fetched.append(x) or get(x)
    )
    _, differs = checks._repeat(
        lambda: jax.numpy.array([1.0, np.nan, next(turns)]), (), lambda x: [x[:2]], runs=200
    )
    assert (differs, next(turns), len(jax.tree.leaves(fetched))) == (False, 200, 2)


def test_a_reference_that_fails_is_reported_with_its_traceback(monkeypatch):
    def linear(kernels, x, weight, numerics):
        if not kernels.gpu:
            raise TypeError("planted")
        return dense.linear(x, weight, numerics)

    monkeypatch.setattr(Kernels, "linear", linear)
    case = cases.linear_case(3, (64, 64), "bfloat16", EXACT)
    finding = checks.check(case, Kernels(gpu=True))
    assert "its reference failed (TypeError: planted)" in finding.fault
    assert 'raise TypeError("planted")' in finding.traceback


def test_jax_is_told_the_memory_fraction_before_it_starts():
    code = (
        "import os, mtp_jax.cli.main; mtp_jax.LLM(gpu_memory_utilization=0.85); "
        "print(os.environ['XLA_CLIENT_MEM_FRACTION'])"
    )
    settings = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    assert subprocess.check_output([sys.executable, "-c", code], env=settings) == b"0.85\n"
