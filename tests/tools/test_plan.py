"""`mtp-jax plan`, and the same arithmetic at start-up."""

import json
import math
import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from mtp_jax import LLM
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.engine import build
from mtp_jax.llm import engine_of
from mtp_jax.model.rotary import frequencies, turns
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import paged_attention
from mtp_jax.ops.attention_gates import AttentionGates
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck import cases
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.tools.plan.compiled import abstract_call, state_shard
from testkit import PUBLISHED
from testkit.deployments import DENSE, DEPLOYMENTS, NEXT, planned
from testkit.tiny import FP8_CONFIG

FP8 = "--hf-overrides", json.dumps(FP8_CONFIG)


@pytest.fixture
def plan(run, tmp_path):
    def call(*arguments):
        code, out, _ = run("plan", *arguments, "--json", tmp_path / "plan.json")
        return code, " ".join(out.split()), json.loads((tmp_path / "plan.json").read_text())

    return call


def test_the_80b_in_fp8_fits_one_h200(plan):
    code, out, report = plan("--model", NEXT, "--gpu", "H200", *FP8, "--num-speculative-tokens", 3)
    assert (code, report["fits"], report["max_model_len"]) == (0, True, 262144)
    assert "It fits 1 x H200" in out
    assert "computed, not measured" in out
    published = (PUBLISHED / f"{NEXT.name}-FP8" / "tensors.tsv").read_text().splitlines()[1:]
    sizes = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
    listed = sum(
        sizes[dtype] * math.prod(map(int, shape.split(","))) * int(count)
        for _, dtype, shape, count in map(str.split, published)
    )
    assert report["bytes"]["weights"] == pytest.approx(listed, rel=1e-4)
    plain, drafting, *_ = report["ceilings"]
    # About 3 billion parameters are active: 1 byte each, and 2 for the output matrix.
    assert 3.5e9 < plain["step_bytes"] < 4.5e9
    assert plain["tokens_per_second"] == pytest.approx(4.8e12 / plain["step_bytes"])
    assert drafting["tokens_per_step"] == 1 + 0.75 + 0.75**2 + 0.75**3


@pytest.mark.parametrize(
    ("flags", "remedies"),
    [
        (("--model", NEXT, "--gpu", "h200"), ["tensor_parallel_size", "an FP8 checkpoint"]),
        (
            ("--model", DENSE, "--gpu-memory", 48, *FP8, "--max-model-len", 262144),
            ["max_model_len", "tensor_parallel_size"],
        ),
        (("--model", DENSE, "--gpu", "h100", "--max-num-seqs", 200), ["max_num_seqs"]),
    ],
)
def test_what_is_said_to_fit_instead_does(plan, flags, remedies):
    code, out, report = plan(*flags)
    assert (code, report["fits"]) == (1, False)
    assert all(remedy in out.partition("would fit")[2] for remedy in remedies)
    for name, value in re.findall(r"(\w+)=(\d+)", out.partition("would fit")[2]):
        flag = f"--{name.replace('_', '-')}"
        assert plan(*flags, flag, value)[0] == 0
        if name != "tensor_parallel_size":
            assert plan(*flags, flag, int(value) + (64 if name == "max_model_len" else 1))[0] == 1


def test_two_h100s_hold_eight_64k_requests_of_the_27b():
    _, _, capacity = planned("27B-FP8-2xH100")
    assert capacity.pages >= 8 * capacity.table_width


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--gpu"),
        (("--gpu", "v100"), "h100, h200"),
        (("--gpu-memory", "nan"), "--gpu-memory"),
        (("--gpu", "h100", "--acceptance", 2), "--acceptance"),
        (("--gpu", "h100", "--tensor-parallel-size", 4), "does not divide"),
    ],
)
def test_a_mistake_is_one_line(run, flags, message):
    code, out, err = run("plan", *flags)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_start_up_fills_its_fraction_of_memory_and_refuses_before_loading(checkpoint, monkeypatch):
    monkeypatch.setattr(build, "gpu_bytes", lambda fraction, devices: int(fraction * 280e6))
    options = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "max_model_len": 4096}
    small = engine_of(
        LLM(checkpoint("qwen3_next"), **options, gpu_memory_utilization=0.145)
    )._runner
    held = size_in_bytes([small.weights, small.state]) + small.capacity.workspace_bytes
    assert 0 <= 0.145 * 280e6 - held < small.capacity.footprint.page_bytes

    monkeypatch.delattr(Checkpoint, "weights")
    with pytest.raises(ValueError, match=r"GB a device \(weights .*would fit with max_num_seqs=2"):
        LLM(checkpoint("qwen3_next"), **options, gpu_memory_utilization=0.035)


def sizes_made(jaxpr):
    """The numbers of elements in the arrays that a program computes."""
    for eqn in jaxpr.eqns:
        yield from (math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
        for inner in jaxprs_in_params(eqn.params):
            yield from sizes_made(inner)


@pytest.mark.parametrize("name", ["80B-FP8-1xH200", "27B-FP8-1xH100"])
def test_the_pool_fills_the_card_and_no_temporary_outgrows_a_32_bit_index(name):
    """With four layers the pool is as large as it can be, and so is the budget."""
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    sizes = {"hf_overrides": FP8_CONFIG | layers, "max_model_len": 262144}
    _, _, capacity = planned(name, **sizes, max_num_seqs=32, max_num_batched_tokens=8192)
    assert capacity.spare_bytes < capacity.footprint.page_bytes
    assert state_shard(capacity).pages.keys.size > 2**32
    mesh = jax.sharding.Mesh(jax.devices()[:1], (AXIS,))
    for which in ("prefill", "decode"):
        program, arguments = abstract_call(which, capacity, Kernels(gpu=True), mesh, 3)
        given = {x.size for x in jax.tree.leaves(arguments[1:])}
        made = set(sizes_made(program.trace(*arguments).jaxpr.jaxpr))
        assert 2**24 < max(made - given) < 2**31


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_num_batched_tokens", 262144),
        ("max_num_seqs", 4096),
        ("num_gpu_blocks_override", 1_300_000),
    ],
)
def test_a_size_that_would_overflow_is_refused(run, name, value):
    flags = "--model", NEXT, "--gpu-memory", 5000, f"--{name.replace('_', '-')}", value
    code, _, err = run("plan", *flags)
    assert code == 2
    assert f"{name}={value} would overflow a 32-bit index" in err


def test_rotation_and_attention_at_the_last_position():
    config = read_config(DEPLOYMENTS["80B-FP8-1xH200"][1]["model"])
    last = 262143
    x = cases.noise((1, 1, 256))
    turned = (x[0, 0, :32] + 1j * x[0, 0, 32:64]) * np.exp(
        1j * (np.float32(last) * frequencies(config)).astype(float)
    )
    gains = jax.numpy.zeros(256)
    gates = AttentionGates(gains, gains, turns(jax.numpy.array([last]), config), 0)
    ours = gates.rotate(jax.numpy.array(x))[0, 0]
    np.testing.assert_allclose(ours[:64], np.r_[turned.real, turned.imag], atol=1e-4)

    case = cases.attention_case(last + 1, 1, (1, 1, 8), Numerics(exact=True))
    q, pages, layer, tables, *_ = case.arrays
    k, v = (
        pool[tables[0, :-1], layer.place[0]].reshape(-1, 8) for pool in (pages.keys, pages.values)
    )
    weights = np.exp(k.astype(float) @ q[0, 0, 0])
    out = paged_attention(*jax.tree.map(jax.numpy.array, case.arrays), *case.settings)
    np.testing.assert_allclose(out[0, 0, 0], weights @ v / weights.sum(), atol=1e-5)


@pytest.mark.hopper
def test_compile_reports_on_each_program_and_kernel(plan, checkpoint):
    pytest.importorskip("jax_plugins", reason="needs the `deviceless` extra")
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--num-speculative-tokens", 0
    code, out, report = plan(
        "--model", checkpoint("for_kernels"), "--gpu", "h100", *flags, "--compile"
    )
    assert code == 0
    assert [one["name"] for one in report["programs"]] == ["prefill", "decode", "score"]
    assert all(one["launches"] and one["state_in_place"] for one in report["programs"])
    decode = report["programs"][1]
    assert (decode["graphs"], decode["host_syncs"]) == (1, 0)
    assert decode["launches_per_step"] == decode["launches"]
    runner = engine_of(LLM(checkpoint("for_kernels"), max_num_seqs=1))._runner
    weights, state = (len(jax.tree.leaves(tree)) for tree in (runner.weights, runner.state))
    assert decode["buffers"] == weights + 2 * state + 2  # With the batch and the result.
    assert re.search(r"delta_step 1 \d+ 0 ", out)
