"""`kv_cache_dtype="fp8"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError
from mtp_jax.batch.job import Job
from mtp_jax.engine.options import Options
from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import from_cache, to_cache
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck import checks, step_cases
from mtp_jax.tools.plan.cards import CARDS
from mtp_jax.tools.plan.plan import capacity_on
from testkit.kernels import require_the_kernels
from testkit.rig import Rig, chosen_logprobs, job, varied
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

NEXT = CONFIGS["qwen3_next"]
SCALES = {
    "model.layers.1.self_attn.k_scale": np.float32([0.03]),
    "model.layers.1.self_attn.v_proj.v_scale": np.array(0.02, np.float32),
    "mtp.layers.0.self_attn.k_scale": np.float32([0.05]),
    "mtp.layers.0.self_attn.v_scale": np.float32([0.07]),
}


def test_an_entry_is_rounded_to_e4m3_and_saturates_unless_it_is_not_finite():
    x = jnp.array([1.06, 1.07, -500, 2**-9, np.inf, np.nan])
    stored = from_cache(to_cache(x, np.dtype(np.uint8))).astype(jnp.float32)
    np.testing.assert_array_equal(stored, [1, 1.125, -448, 2**-9, np.nan, np.nan])


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        pytest.param("bfloat16", "auto", marks=pytest.mark.slow),
        pytest.param("float32", "auto", marks=pytest.mark.thorough),
        pytest.param("bfloat16", "xla", marks=pytest.mark.thorough),
    ],
)
def test_the_promise_holds_with_the_checkpoints_scales(tmp_path, rigs, dtype, kernels):
    folder = write_checkpoint(tmp_path, NEXT, random_tensors(NEXT) | SCALES)
    rig = Rig(folder, kv_cache_dtype="fp8", dtype=dtype, kernels=kernels)
    plain = rigs("qwen3_next", "float32")
    jobs = [job(60, max_tokens=12, top_p=0.9), job(3, temperature=0)]
    for one, out in zip(jobs, rig.check(jobs, varied(3), k=3, slots=2), strict=True):
        rig.reset()
        (scores,) = rig.llm.score({"prompt_token_ids": one.prompt + out.token_ids}, use_tqdm=False)
        assert scores[len(one.prompt) :].tolist() == chosen_logprobs(out)

    # The cache holds the entries over their scales, and the model undoes that.
    tokens = job(40).prompt
    plain.reset()
    for read in (LLM.logits, lambda llm, tokens: llm.draft_logits(tokens, 2)[0]):
        ours, exact = (read(one.llm, tokens) for one in (rig, plain))
        assert np.median(np.abs(ours - exact)) < 0.1 * exact.std()
    for pool, scales in zip(
        jax.tree.leaves(rig.runner.state.pages), [(0.03, 0.05), (0.02, 0.07)], strict=True
    ):
        entries = np.asarray(from_cache(pool[1:]), np.float32)
        for layer, scale in enumerate(scales):
            written = entries[:, layer][entries[:, layer] != 0]
            assert 0.7 < scale * np.nanstd(written) < 1.5

    name = "model.layers.1.self_attn.k_scale"
    norm = {"model.norm.weight": random_tensors(NEXT)["model.norm.weight"]}
    rig.llm.update_weights(norm | {name: SCALES[name]})
    with pytest.raises(CheckpointError, match="other scales for the KV cache"):
        rig.llm.update_weights(norm | {name: 2 * SCALES[name]})


def test_new_weights_cannot_keep_scales_that_a_new_engine_would_not_have(tmp_path):
    tensors = random_tensors(NEXT)
    scaled = write_checkpoint(tmp_path / "scaled", NEXT, tensors | SCALES)
    llm = LLM(scaled, kv_cache_dtype="fp8")
    llm.update_weights(scaled)
    llm.update_weights(tensors)  # Arrays replace only themselves.
    name = "model.layers.1.self_attn.k_scale"
    for new in (
        write_checkpoint(tmp_path / "bare", NEXT, tensors),
        tensors | {name: np.ones(1, "f4")},
    ):
        with pytest.raises(CheckpointError, match=r"other scales for the KV cache \(1 for 0.03 "):
            llm.update_weights(new)


@pytest.mark.parametrize("kernels", [Kernels(native=True), Kernels(gpu=True)], ids=str)
def test_a_backend_matches_the_reference(kernels):
    require_the_kernels()
    case = step_cases.attention_step_case(130, BLOCK, (4, 2, 64), Numerics(False), fp8=True)
    assert checks.check(case, kernels).fault is None


@pytest.mark.parametrize(
    ("scale", "message"), [([1, 2], "a single float"), ([0], "not a positive scale")]
)
def test_a_bad_scale_is_refused_only_if_it_is_used(tmp_path, scale, message):
    tensors = random_tensors(NEXT) | {"model.layers.1.self_attn.k_scale": np.float32(scale)}
    LLM(write_checkpoint(tmp_path, NEXT, tensors))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path, kv_cache_dtype="fp8")


def test_it_halves_a_page_and_is_a_setting_of_a_batch_job():
    fp8 = {"kv_cache_dtype": "fp8_e4m3"}
    usual, halved = (capacity_on(CARDS["h100"], Options(**x)).footprint for x in ({}, fp8))
    assert usual.page_bytes == 2 * halved.page_bytes
    assert Job(fp8).settings == Job().settings | {"kv_cache_dtype": "fp8"}
    assert "kv_cache_dtype" not in Job().settings  # Older resume files do not have it.
