"""The kernels as cards other than Hopper run them: with mma, and some without TMA or E4M3."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.pallas.architecture import SM_80, SM_120, targeting
from mtp_jax.ops.selfcheck import cases, checks, step_cases
from mtp_jax.quant.fp8 import FP8
from testkit.kernels import EXACT, ROUNDED, reruns_alike

if reason := machine_unsupported_reason():
    pytest.skip(f"the kernels need {reason}", allow_module_level=True)

from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import AsyncCopyGmemToSmemTask

from mtp_jax.ops.pallas import e4m3, matmul, mma, mosaic

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("numpy_callbacks")]
INTERPRETED = Kernels(OPERATIONS)
ODD_SIZES = partial(step_cases.linears_case, 37, 128, (1, 48, 136), FP8, ROUNDED, gated=64)
CASES = [
    (SM_80, ODD_SIZES),
    (SM_80, partial(cases.linear_case, 9, (70, 192), "float32", EXACT)),
    (SM_80, partial(step_cases.mixture_case, 11, Router(2, True), (3, 128, 128), "NVFP4", ROUNDED)),
    (SM_80, partial(step_cases.mixture_case, 1, Router(1, True), (2, 128, 128), "int4", ROUNDED)),
    (SM_80, partial(step_cases.attention_step_case, 70, 2, (1, 1, 128), ROUNDED, fp8=True)),
    (SM_80, partial(cases.attention_case, 67, 64, (1, 1, 64), EXACT, first=1)),
    (SM_80, partial(cases.delta_prefill_case, 2, (1, 1, 128, 128), ROUNDED)),
    (SM_120, partial(cases.linear_case, 3, (200, 256), "bfloat16", ROUNDED)),
    (SM_120, partial(step_cases.attention_step_case, 130, 3, (2, 1, 128), ROUNDED)),
]


@pytest.fixture(autouse=True)
def _as_a_hopper_would(monkeypatch):
    """The interpreter loads with TMA on any card, so it needs TMA's fence."""
    monkeypatch.setattr(mosaic, "fence", mosaic.plgpu.commit_smem)
    monkeypatch.setattr("mtp_jax.ops.pallas.delta_prefill._INTERPRETED_ROWS", 64)


def forbid_loads_beyond_an_array(monkeypatch):
    monkeypatch.setattr(AsyncCopyGmemToSmemTask, "out_of_bounds_source_fill", None)


@pytest.mark.parametrize(
    ("card", "recipe"), CASES, ids=[f"{card.name}-{one.func.__name__}" for card, one in CASES]
)
def test_a_kernel_matches_its_reference_and_keeps_a_tokens_bits(monkeypatch, card, recipe):
    if not card.has_tma:
        forbid_loads_beyond_an_array(monkeypatch)
    case = recipe()
    with targeting(card):
        assert checks.check(case, INTERPRETED).fault is None
        assert reruns_alike(case, INTERPRETED)


@pytest.mark.usefixtures("untraced")
def test_a_load_beyond_an_array_would_be_caught(monkeypatch):
    forbid_loads_beyond_an_array(monkeypatch)
    monkeypatch.setattr(matmul, "pad_tokens", lambda x, _: x)
    with targeting(SM_80):
        assert "bounds" in checks.check(ODD_SIZES(), INTERPRETED).traceback.lower()


def places(layout, shape):
    """Which element each lane of each warp holds, in the order of the lane's registers."""
    layout = layout.to_mgpu()
    tiled_shape = layout.tiling.tile_shape(shape)
    tiled = np.empty(tiled_shape, int)
    for index in np.ndindex(shape):
        tiled[layout.tiling.tile_indices(index)] = np.ravel_multi_index(index, shape)
    warps = layout.partitioned_warp_dims
    outer = [*warps, *layout.partitioned_lane_dims]
    moved = np.moveaxis(tiled, [*outer, layout.vector_dim], [*range(len(outer)), -1])
    return moved.reshape(4 if warps else 1, 32, -1)


def test_the_layouts_that_are_renamed_for_mma_hold_the_same_elements():
    shape = 64, 32
    np.testing.assert_array_equal(places(mosaic.TILE, shape), places(mma.LEFT, shape))
    np.testing.assert_array_equal(places(mma.UNPAIRED_RIGHT, shape), places(mma.RIGHT, shape))
    # These are the first lane's entries of A and of B in PTX's description of mma.m16n8k16.
    rows, columns = np.divmod(places(mma.LEFT, shape)[0, 0, :8], 32)
    assert (rows.tolist(), columns.tolist()) == ([0, 0, 8, 8] * 2, [0, 1, 0, 1, 8, 9, 8, 9])
    assert (places(mma.RIGHT, shape)[0, 0, :4] // 32).tolist() == [0, 1, 8, 9]


def test_e4m3_is_converted_exactly_with_no_instruction_for_it():
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)
    values = codes.astype(np.float32)
    ordered = np.sort(values[np.isfinite(values)])
    ties = (ordered[1:] + ordered[:-1]) / 2
    inputs = np.concatenate([values, ties, np.nextafter(ties, 448), np.nextafter(ties, -448)])
    with targeting(SM_80):
        widened = np.asarray(jax.jit(e4m3.as_float32)(codes))
        rounded = jax.jit(e4m3.rounded_bits)(inputs)
    np.testing.assert_array_equal(widened, values)
    np.testing.assert_array_equal(np.signbit(widened), np.signbit(values))
    np.testing.assert_array_equal(rounded, inputs.astype(jnp.float8_e4m3fn).view(np.uint8))
