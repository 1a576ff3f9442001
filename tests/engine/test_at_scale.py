"""Bit-reproducibility at sizes that small tests miss: published widths, and a long prompt."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.engine.programs import jitted
from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import linear
from testkit import PUBLISHED
from testkit.rig import Rig, job, varied

SMALL_TABLES = {"num_experts": 12, "vocab_size": 32768, "eos_token_id": 0}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "dtype", "overrides"),
    [
        slow("Qwen3-Next-80B-A3B-Instruct", "bfloat16", SMALL_TABLES),
        thorough("Qwen3.5-0.8B", "float32", {}),
        thorough("Qwen3.5-0.8B", "bfloat16", {}),
        thorough("Qwen3-Next-80B-A3B-Instruct", "bfloat16", {"num_experts": 32}),
    ],
)
def test_the_promise_at_published_widths(name, dtype, overrides):
    """XLA picks kernels, and splits work among threads, by size. The weights are random."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    rig = Rig(PUBLISHED / name, dtype=dtype, load_format="dummy", hf_overrides=layers | overrides)
    jobs = [job(5 + 13 * index, max_tokens=9, top_p=0.9) for index in range(9)]
    rig.begin(jobs)
    with rig.decoding_padded_to(16), rig.prefill_padded_to(8):
        rig.check(jobs, varied(3), k=3, blocks=8)
    rig.check(jobs[:1], varied(2), k=2)

    runner = rig.runner
    step = runner.setup, runner.weights, runner.state, runner.decode_batch([], 2, {}, 1)
    temporary = jitted.decode.lower(*step).compile().memory_analysis().temp_size_in_bytes
    assert temporary < runner.weights["embed_tokens.weight"].nbytes / 4  # It is never copied.


def check_a_long_prompt_beside_short_ones(rig, length, max_tokens):
    shorts = []
    for seed, task in enumerate(["Open the file.", "Close it.", "Parse a date.", "Sort the keys."]):
        one = job(1, seed=seed, max_tokens=max_tokens, temperature=0.6 * (seed % 2), trace=True)
        one.prompt = rig.llm.chat_prompt([{"role": "user", "content": task}])["prompt_token_ids"]
        shorts.append(one)
    alone = rig.check(shorts, k=2, blocks=8)

    long = job(length, max_tokens=8)
    rig.reset(k=2, slots=8, blocks=8)
    rig.llm.add_request("long", long.ids, long.params)
    for index, one in enumerate(shorts):
        rig.add(str(index), one)
    rig.finish()
    # These outputs are traced, so their drafts are compared too.
    assert [rig.latest[str(index)].outputs[0] for index in range(4)] == alone
    assert rig.latest["long"].outputs[0].finish_reason == "length"


@pytest.mark.slow
def test_a_4k_prompt_leaves_short_requests_alone():
    rig = Rig(demo_folder(), max_model_len=4096 + 64, max_num_seqs=8)
    with rig.runner.padded(rows=8, blocks=8):
        check_a_long_prompt_beside_short_ones(rig, 4096, max_tokens=40)


def peak_memory_with_a_64k_prompt():
    rig = Rig(demo_folder(), max_model_len=65536 + 64, max_num_seqs=8)
    check_a_long_prompt_beside_short_ones(rig, 65536, max_tokens=400)
    # Unlike getrusage's peak, this one does not start from that of the process that spawned us.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_64k_prompt_leaves_short_requests_alone_and_stays_under_4_gb():
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
        peak = fresh_process.submit(peak_memory_with_a_64k_prompt).result()
    print(f"peak memory: {peak / 1e9:.2f} GB")
    assert peak < 4e9


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize(
    "shape", [slow((32, 2048)), thorough((2048, 4096)), thorough((1024, 17408))]
)
def test_a_row_of_a_matmul_has_the_same_bits_under_a_large_budget(shape, stored):
    rng = np.random.default_rng(0)
    product = jax.jit(partial(linear, numerics=Numerics(exact=False)))
    weight = rng.normal(size=shape).astype(stored)
    x = rng.standard_normal((4096, shape[1]), "f4")
    np.testing.assert_array_equal(product(x, weight)[-3:], product(x[-3:], weight))
