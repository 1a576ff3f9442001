"""The DeltaNet's Pallas kernels give a token the same bits in prefill as in decode.

The interpreter shows that both compute the same formulas on the same inputs. `lowering` checks
that a GPU's compiler has no freedom to round them differently.
"""

from dataclasses import replace

import pytest

from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.selfcheck import cases, checks, in_decode
from testkit.kernels import KERNELS, reruns_alike

if reason := machine_unsupported_reason():
    pytest.skip(f"the kernels need {reason}", allow_module_level=True)

from mtp_jax.ops.pallas import delta_prefill

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("numpy_callbacks")]


@pytest.mark.parametrize(
    ("tokens", "key_heads", "heads", "exact"),
    [
        (5, 1, 2, True),
        pytest.param(7, 2, 4, False, marks=pytest.mark.thorough),
        pytest.param(BLOCK, 1, 1, True, marks=pytest.mark.thorough),
    ],
)
def test_prefill_has_the_bits_of_decode(monkeypatch, capsys, tokens, key_heads, heads, exact):
    """Here the interpreter splits each head's state among programs, as a GPU does."""
    monkeypatch.setattr(delta_prefill, "_INTERPRETED_ROWS", delta_prefill._ROWS)
    shape = key_heads, heads, 128, 128
    case = cases.delta_prefill_case(2, shape, Numerics(exact))
    blocks = case.arrays[2]
    blocks.lengths[:2] = tokens, 1
    if tokens < BLOCK:  # Decode reaches no block's end, so the rerun has only the final state.
        blocks.snapshots[0] = blocks.slots[0]
    rerun = in_decode.delta_rerun(case.arrays, [0], shape)
    assert reruns_alike(replace(case, rerun=rerun), KERNELS)
    assert checks.RACE not in capsys.readouterr().out
