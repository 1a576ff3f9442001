"""A weight's format is its type. One with no kernel falls back or is refused, never misread."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError, InputError
from mtp_jax.config import parse_config
from mtp_jax.engine import kernel_selection
from mtp_jax.ops import Numerics, dense
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.pallas.weights import kernel_weight
from mtp_jax.ops.selfcheck import cases, sampler_cases
from mtp_jax.quant import QuantizedWeight, dequantize
from testkit.tiny import CONFIGS, quantised, random_tensors, write_checkpoint

EXACT = Numerics(exact=True)
BACKENDS = pytest.mark.parametrize(
    "kernels",
    [Kernels(), Kernels(native=True), Kernels(gpu=True)],
    ids=["reference", "native", "xla_gpu"],
)


class PackedWeight(QuantizedWeight):
    """Two 4-bit values in a byte, and a scale for each row. No backend has a kernel for it."""

    packed: jax.Array
    scales: jax.Array

    @property
    def shape(self):
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def dequantize(self):
        unpacked = jnp.stack([self.packed & 15, self.packed >> 4], axis=-1)
        return (unpacked.reshape(self.shape).astype(jnp.float32) - 8) * self.scales


@pytest.fixture
def weight():
    packed = np.random.default_rng(0).integers(256, size=(96, 64), dtype=np.uint8)
    return PackedWeight(jnp.asarray(packed), jnp.asarray(cases.noise((96, 1), spread=0.02)))


@BACKENDS
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_a_bare_integer_array_is_refused_and_not_read_as_fp8(kernels, dtype):
    values = jnp.ones((64, 64), dtype)
    for use in (
        lambda: kernels.linear(jnp.ones((2, 64)), values, EXACT),
        lambda: kernels.linear(jnp.ones((2, 64)), values, EXACT, 8),
        lambda: dense.look_up(values, jnp.arange(2)),
        lambda: kernel_weight(values[None]),
        lambda: dequantize(values),
    ):
        with pytest.raises(TypeError, match=f"a bare {np.dtype(dtype)} array has no meaning"):
            jax.eval_shape(use)


def test_an_integer_tensor_is_refused_even_if_it_has_scales(tmp_path):
    name = "model.layers.0.mlp.shared_expert.gate_proj.weight"
    tensors, _ = quantised(random_tensors(CONFIGS["qwen3_next"]))
    tensors[name] = tensors[name].view(np.uint8)
    with pytest.raises(CheckpointError, match=f"unused tensors: {name}_scale_inv"):
        LLM(write_checkpoint(tmp_path, CONFIGS["qwen3_next"], tensors))
    del tensors[f"{name}_scale_inv"]
    with pytest.raises(CheckpointError, match=f"{name} is U8"):
        LLM(write_checkpoint(tmp_path, CONFIGS["qwen3_next"], tensors))


@BACKENDS
def test_a_format_with_no_kernel_is_dequantised_and_multiplied(kernels, weight):
    x = cases.noise((5, 128))
    expected = x @ np.asarray(dequantize(weight)).T
    linear = jax.jit(kernels.linear, static_argnums=(2, 3))
    np.testing.assert_allclose(linear(x, weight, EXACT, None), expected, atol=1e-5)
    np.testing.assert_allclose(linear(x, weight, EXACT, 70), expected[:, :70], atol=1e-5)


def test_that_path_is_batch_invariant_and_can_look_rows_up(weight):
    x = cases.noise((70, 128))
    linear = jax.jit(lambda x, weight: dense.linear(x, weight, Numerics(exact=False)))
    np.testing.assert_array_equal(linear(x[7:8], weight), linear(x, weight)[7:8])
    tokens = np.array([[0, 95], [5, 5]], np.int32)
    rows = jax.jit(dense.look_up)(weight, tokens)
    np.testing.assert_array_equal(rows, np.asarray(dequantize(weight))[tokens])


def test_the_pallas_kernels_refuse_a_format_by_name(weight):
    config = parse_config(CONFIGS["for_kernels"])
    footprint = SimpleNamespace(config=config, weights={"lm_head.weight": weight})
    for wanted in ("pallas", "auto"):
        with pytest.raises(InputError, match=r"lm_head\.weight is PackedWeight"):
            kernel_selection.gpu_kernels(wanted, footprint, None)
    with pytest.raises(NotImplementedError, match="no Pallas kernel for PackedWeight"):
        kernel_weight(weight)


def test_a_failed_sampler_kernel_is_said_to_cost_only_speed(monkeypatch):
    monkeypatch.setattr(kernel_selection, "check", lambda *_: SimpleNamespace(fault="has a race"))
    recipes = [lambda: sampler_cases.draw_case(3, 2100), lambda: sampler_cases.score_case(2, 2100)]
    with pytest.warns(UserWarning, match="slower XLA backend runs instead") as seen:
        kernels = kernel_selection.vetted(Kernels(OPERATIONS, gpu=True), recipes)
    assert OPERATIONS - kernels.pallas == {"draw", "score"}
    assert not any("may vary" in str(warning.message) for warning in seen)
