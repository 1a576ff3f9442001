"""A CPU's kernels: right, the same bits in any batch, and replaced where they cannot be built."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delta import check_replay

from mtp_jax.engine.kernel_selection import native_unsupported_reason
from mtp_jax.ops import Numerics
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build, forms
from mtp_jax.ops.selfcheck import cases, checks, step_cases

EXACT = Numerics(exact=True, prefill=False)
linear = jax.jit(forms.linear, static_argnames=("numerics", "outputs"))


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    if obstacle := build.unsupported_reason():
        pytest.skip(f"the kernels need {obstacle}")


def test_they_are_the_default(rig):
    assert (native_unsupported_reason(), str(rig.runner.setup.kernels)) == (None, "native")


@pytest.mark.parametrize(
    ("shape", "numerics"),
    [
        *((shape, EXACT) for shape in [(1, 32), (2, 2048), (97, 1056), (101, 96), (1030, 3584)]),
        ((101, 2080), Numerics(exact=False, prefill=False)),
        ((1, 32), Numerics(exact=False, prefill=True)),
        ((199, 2080), Numerics(exact=False, prefill=True)),
    ],
)
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(shape, numerics):
    weight = cases.noise(shape, jnp.bfloat16, shape[1] ** -0.5)
    x = cases.noise((140, shape[1]))
    whole = np.asarray(linear(x, weight, numerics))
    read = x if numerics.exact else x.astype(weight.dtype)
    np.testing.assert_allclose(whole, read.astype(float) @ weight.astype(float).T, atol=1e-5)
    for rows in (1, 2, 3, 4, 5, 6, 7, 13, 17, 40, 64, 130):
        np.testing.assert_array_equal(
            linear(x[7 : 7 + rows], weight, numerics), whole[7 : 7 + rows]
        )
    some = -(-shape[0] // 3)
    np.testing.assert_array_equal(linear(x, weight, numerics, some), whole[:, :some])


@pytest.mark.parametrize(
    "recipe",
    [
        partial(cases.experts_case, 21, 3, (7, 256, 96), "bfloat16", EXACT),
        partial(cases.experts_case, 130, 2, (3, 512, 256), "bfloat16", Numerics(False, True)),
        partial(cases.linear_case, 13, (101, 4128), "bfloat16", Numerics(False, True)),
        partial(cases.attention_case, 200, 3, (4, 2, 64), Numerics(False, True)),
        partial(cases.attention_case, 578, 4, (7, 1, 256), Numerics(False, False)),
        partial(step_cases.attention_step_case, 130, 9, (16, 2, 96), Numerics(False, False)),
        partial(cases.delta_prefill_case, 4, (2, 4, 128, 128), EXACT),
        partial(cases.delta_prefill_case, 4, (1, 1, 32, 96), EXACT),
        partial(step_cases.delta_step_case, 3, 9, (2, 4, 128, 128), EXACT),
        partial(step_cases.delta_step_case, 2, 1, (1, 3, 256, 5), EXACT),
    ],
)
def test_a_kernel_matches_its_twin(recipe):
    assert checks.check(recipe(), Kernels(native=True)).fault is None


def test_the_delta_step_replays_what_was_accepted():
    check_replay(forms.delta_rule)


@pytest.mark.thorough
@pytest.mark.parametrize("wanted", build._INSTRUCTIONS, ids="+".join)
def test_they_hold_for_each_set_of_instructions(wanted, tmp_path):
    if not build._processor_flags() >= set(wanted) - {build.PAIRS}:
        pytest.skip("this processor lacks them")
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    if build.PAIRS not in build._processor_flags():
        settings["CXX"] = f"c++ -include '{Path(__file__).with_name('emulated_bfloat16.h')}'"
    program = (
        "import sys, pytest; from mtp_jax.ops.native import build; "
        f"build.instructions = lambda: {wanted}; "
        "sys.exit(build.obstacle() or pytest.main(sys.argv[1:]))"
    )
    arguments = __file__, "--noconftest", "-k", "any_batch or its_twin or replays"
    subprocess.run([sys.executable, "-c", program, *arguments], env=settings, check=True)


def test_no_weight_is_copied():
    weight = jax.ShapeDtypeStruct((1 << 16, 1024), jnp.bfloat16)
    compiled = linear.lower(np.ones((2, 1024), "f4"), weight, EXACT, 4096).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 16


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'"])
def test_with_no_compiler_xla_takes_over(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert "C++17 compiler" in build.unsupported_reason.__wrapped__()
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.thorough
def test_generate_needs_no_compiler_and_survives_a_damaged_library(tmp_path):
    def answer(**settings):
        command = [sys.executable, "-m", "mtp_jax", "generate", "Close it.", "--max-tokens", "4"]
        settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | settings
        return subprocess.check_output([*command, "--temperature", "0"], env=settings)

    plain = answer(CXX="false")
    assert not list(tmp_path.glob("*/*.so"))
    assert answer() == plain
    (library,) = tmp_path.glob("*/*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert answer() == plain
    assert max(file.stat().st_size for file in tmp_path.glob("*/*.so")) == len(whole)
