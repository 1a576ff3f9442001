"""Block-scaled FP8 checkpoints: they mean what their scales say, and stay FP8 in memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.tensors import ArrayTensor
from mtp_jax.checkpoint.validate import match
from mtp_jax.config import parse_config
from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import linear
from mtp_jax.ops.selfcheck import cases
from mtp_jax.quant import dequantize
from mtp_jax.quant.fp8 import FP8, Fp8Weight
from mtp_jax.quant.storage import size_in_bytes
from testkit import PUBLISHED
from testkit.listed import listed_tensors
from testkit.rig import job, varied
from testkit.tiny import CONFIGS, FP8_CONFIG, quantised, random_tensors, write_checkpoint


def load(folder, dtype):
    return dict(Checkpoint.check(folder, read_config(folder), dtype).weights(None))


@pytest.mark.parametrize("kind", ["broad", "qwen3_5", "qwen3_5_moe"])
def test_each_value_is_multiplied_by_its_own_scale(checkpoint, kind):
    """Through Qwen3-Next's regrouped rows, fused and separate experts, and partial blocks."""
    ours = load(checkpoint(f"{kind}.fp8"), "float32")
    meant = load(checkpoint(f"{kind}.meant"), "float32")
    assert isinstance(ours["mtp.layers.0.self_attn.q_proj.weight"], Fp8Weight)
    assert size_in_bytes(ours) < size_in_bytes(meant) / 2.5
    for path, weight in ours.items():
        np.testing.assert_array_equal(jax.jit(dequantize)(weight), dequantize(meant[path]), path)


@pytest.mark.slow
def test_logits_match_transformers_on_the_dequantised_weights(rigs, checkpoint):
    from testkit.reference import Reference

    llm = rigs("broad.fp8", "float32").llm
    tokens = job(60).prompt
    reference = Reference(checkpoint("broad.meant"))
    np.testing.assert_allclose(llm.logits(tokens), reference.logits(tokens), atol=1e-3)
    np.testing.assert_allclose(
        llm.draft_logits(tokens, 2), reference.draft_logits(tokens, 2), atol=1e-3
    )


@pytest.mark.slow
def test_the_promise_holds(rigs):
    """It reuses the prefill of the test above."""
    rig = rigs("broad.fp8", "float32")
    jobs = [job(n, top_p=0.9) for n in (70, 3)]
    rig.begin(jobs)
    with rig.decoding_padded_to(2):
        rig.check(jobs, varied(2), k=2)


@pytest.mark.thorough
def test_the_promise_holds_in_bfloat16_with_larger_batches(rigs):
    rig = rigs("broad.fp8", "bfloat16")
    jobs = [job(n, top_p=0.9) for n in (70, 3, 64)]
    rig.begin(jobs)
    with rig.decoding_padded_to(4), rig.prefill_padded_to(4):
        rig.check(jobs, varied(3), k=3, blocks=4)


@pytest.mark.parametrize("exact", [False, True])
def test_a_row_of_a_scaled_matmul_has_the_same_bits_in_any_batch(exact):
    numerics = Numerics(exact)
    x, weight = cases.linear_case(300, (512, 2048), FP8, numerics).arrays
    product = jax.jit(partial(linear, numerics=numerics))
    whole = np.asarray(product(x, weight))
    np.testing.assert_allclose(
        whole, x @ np.asarray(jax.jit(dequantize)(weight)).T, atol=1e-4 if exact else 3e-2
    )
    for rows in (1, 3, 64):
        np.testing.assert_array_equal(product(x[7 : 7 + rows], weight), whole[7 : 7 + rows])


@pytest.mark.parametrize(
    ("name", "sibling", "count"),
    [
        pytest.param(
            "Qwen3-Next-80B-A3B-Instruct-FP8",
            "Qwen3-Next-80B-A3B-Instruct",
            151479,
            marks=pytest.mark.slow,
        ),
        ("Qwen3.6-35B-A3B-FP8", "Qwen3.6-35B-A3B", 64196),
        ("Qwen3.8-27B-FP8", "Qwen3.6-27B", 1606),
    ],
)
def test_the_published_lists_are_accepted_and_the_config_predicts_their_formats(
    name, sibling, count
):
    config = read_config(PUBLISHED / sibling, FP8_CONFIG)
    tensors = list(listed_tensors(PUBLISHED / name, config))
    fp8 = {name for name, _, dtype in tensors if dtype == "F8_E4M3"}
    headers = {name: ArrayTensor(shape, dtype, None) for name, shape, dtype in tensors}
    config, pieces = match(config, headers)
    assert len(tensors) == count
    assert {path for path, parts in pieces.items() if parts[0].tensor in fp8} == {
        path for path, kind in expected_formats(config, "bfloat16").items() if kind.name == FP8
    }


def test_an_exempt_module_is_matched_whole():
    exempt = [
        "model.layers.0.mlp.shared_expert.gate",
        "model.layers.0.linear_attn.in_proj_qkvz",
        "mtp.layers.0",
    ]
    settings = FP8_CONFIG["quantization_config"] | {"modules_to_not_convert": exempt}
    config = parse_config(CONFIGS["broad"] | {"quantization_config": settings})
    formats = expected_formats(config, "bfloat16")
    assert formats["layers.0.mlp.shared_expert.gate_proj.weight"].name == FP8
    assert formats["layers.0.linear_attn.in_proj_z.weight"].name == "bfloat16"
    assert formats["mtp.layers.0.mlp.experts.down_proj"].name == "bfloat16"


GATE = "model.layers.0.mlp.shared_expert.gate_proj.weight"
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
TAPS = "model.layers.0.linear_attn.conv1d.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{GATE}_scale_inv": None}, f"missing tensors: {GATE}_scale_inv"),
        ({GATE: np.zeros((320, 192), jnp.bfloat16)}, f"unused tensors: {GATE}_scale_inv"),
        ({f"{GATE}_scale_inv": np.ones((2, 1), "f4")}, f"misshapen tensors: {GATE}_scale_inv"),
        ({f"{GATE}_scale_inv": np.ones((3, 2), np.uint8)}, f"{GATE}_scale_inv is U8"),
        ({EXPERT: np.zeros((160, 192), "f4"), f"{EXPERT}_scale_inv": None}, f"{EXPERT} beside it"),
        (
            {
                TAPS: np.zeros((640, 1, 4), jnp.float8_e4m3fn),
                f"{TAPS}_scale_inv": np.ones((640, 1, 1), "f4"),
            },
            f"{TAPS} is FP8",
        ),
    ],
)
def test_a_bad_scale_is_named(tmp_path, changes, message):
    tensors = quantised(random_tensors(CONFIGS["broad"]))[0] | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        LLM(write_checkpoint(tmp_path, CONFIGS["broad"] | FP8_CONFIG, tensors))
