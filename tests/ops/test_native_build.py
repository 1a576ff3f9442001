"""Building the C++ kernels, and falling back to XLA when they cannot be built."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import pytest

from mtp_jax import LLM
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import backend, build
from mtp_jax.ops.selfcheck import native
from mtp_jax.utils.cache_folder import cache_folder
from testkit.kernels import require_the_kernels
from testkit.rig import job, outcome

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    require_the_kernels()


@pytest.fixture
def unloaded(monkeypatch):
    """The process acts as if it had neither loaded nor checked the kernels."""
    monkeypatch.setattr(build, "load", build.load.__wrapped__)
    monkeypatch.setattr(native, "check_native", native.check_native.__wrapped__)
    native._warn_once.cache_clear()


@pytest.fixture
def xla_rig(rigs):
    return rigs("qwen3_next", "bfloat16")


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'"])
def test_without_a_compiler_xla_takes_over_with_one_warning(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert "C++17 compiler" in build.load().reason
    with pytest.warns(UserWarning, match=r"kernels need a C\+\+17 compiler.*rounds diff") as caught:
        assert native.cpu_kernels() == native.cpu_kernels() == Kernels()
    assert len(caught) == 1
    assert not list(tmp_path.glob("*/*"))
    with pytest.raises(pytest.skip.Exception):
        require_the_kernels()


@pytest.mark.usefixtures("unloaded")
def test_without_the_instructions_xla_takes_over_quietly(monkeypatch):
    monkeypatch.setattr(build, "instructions", tuple)
    assert "AVX2" in build.load().reason
    with warnings.catch_warnings(action="error"):
        assert native.cpu_kernels() == Kernels()


@pytest.fixture
def syntax_error(monkeypatch, tmp_path):
    source = tmp_path / "library.cc"
    source.write_text("int planted = ;\n")
    monkeypatch.setattr(build, "SOURCE", source)


@pytest.mark.usefixtures("unloaded", "syntax_error")
def test_a_compile_error_fails_the_tests_and_warns_with_the_first_error():
    first_error = r"library\.cc:1:\d+: error: expected"
    with pytest.raises(pytest.fail.Exception, match=first_error):
        require_the_kernels()
    with pytest.warns(UserWarning, match=f"{first_error}.*XLA backend runs instead"):
        assert native.cpu_kernels() == Kernels()


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize(
    ("kernel", "factor", "fault"),
    [
        ("linear", 1.01, "linear differs from its reference"),
        ("paged_attention", float("nan"), "attention differs from its reference"),
        ("delta_scan", 1.01, "the delta rule differs from its reference"),
        ("delta_rule", 1 + 2**-23, "the delta rule gives a token different bits"),
    ],
)
def test_a_build_that_computes_wrongly_is_replaced_with_a_warning(
    monkeypatch, kernel, factor, fault
):
    right = getattr(backend, kernel)

    def wrong(*arguments):
        return jax.tree.map(lambda x: x * factor, right(*arguments))

    monkeypatch.setattr(build, "load", lambda: None)
    monkeypatch.setattr(backend, kernel, wrong)
    with pytest.warns(UserWarning, match=fault):
        assert native.cpu_kernels() == Kernels()


@pytest.mark.slow
@pytest.mark.usefixtures("unloaded", "syntax_error")
def test_the_engine_warns_of_a_failed_build_and_generates_on_xla(xla_rig):
    llm = LLM(xla_rig.folder, dtype="bfloat16", num_speculative_tokens=0, **xla_rig.sizes)
    one = job(5)
    with pytest.warns(UserWarning, match="library.cc:1"):  # The first use waits for the build.
        (result,) = llm.generate(one.ids, one.params)
    assert outcome(result) == outcome(xla_rig.reference(one))


@pytest.mark.slow
def test_a_damaged_library_is_rebuilt_and_an_intact_one_needs_no_compiler(monkeypatch, tmp_path):
    key = build._cache_key(build.compiler_flags(build.instructions()))
    intact = max(cache_folder().glob(f"{key}-*.so"), key=lambda file: file.stat().st_size)
    damaged = tmp_path / "mtp-jax" / intact.name
    damaged.parent.mkdir()
    damaged.write_bytes(intact.read_bytes()[: intact.stat().st_size // 2])
    load_in_a_new_process = [
        sys.executable,
        "-c",
        "import sys; from mtp_jax.ops.native import build; sys.exit(build.load())",
    ]
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    # To save a compilation, this compiler copies the intact library to its last argument.
    copy = f"""sh -c 'for last; do :; done; cp "{intact}" "$last"'"""
    subprocess.run(load_in_a_new_process, env=settings | {"CXX": copy}, check=True)
    assert damaged.read_bytes() == intact.read_bytes()
    subprocess.run(load_in_a_new_process, env=settings | {"CXX": "false"}, check=True)


@pytest.mark.thorough
def test_the_command_needs_no_compiler_and_survives_a_damaged_library(tmp_path):
    def answer(**settings):
        command = [sys.executable, "-m", "mtp_jax", "generate", "Close it.", "--max-tokens", "4"]
        settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | settings
        return subprocess.check_output([*command, "--temperature", "0"], env=settings)

    on_xla = answer(CXX="false")
    assert not list(tmp_path.glob("*/*.so"))
    assert answer() == on_xla
    (library,) = tmp_path.glob("*/*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert answer() == on_xla
    assert max(file.stat().st_size for file in tmp_path.glob("*/*.so")) == len(whole)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", build.INSTRUCTION_SETS, ids="+".join)
def test_the_source_compiles_for_each_instruction_set(wanted, tmp_path):
    """This needs no processor that has the instructions, so CI sees every branch of an #if."""
    flags = [*build.compiler_flags(wanted), "-O0", "-S"]  # Inlining checks the instructions.
    try:
        build.run_compiler(flags, build.SOURCE, tmp_path / "unused")
    except subprocess.CalledProcessError as error:
        pytest.fail(error.stderr)


@pytest.mark.parametrize("wanted", build.INSTRUCTION_SETS, ids="+".join)
@pytest.mark.parametrize(
    "tests",
    [
        pytest.param("small", marks=pytest.mark.slow),
        pytest.param("any_batch or its_reference or replays", marks=pytest.mark.thorough),
    ],
    ids=["few", "all"],
)
def test_the_kernels_are_correct_for_each_instruction_set(tests, wanted, tmp_path):
    if wanted == build.instructions():
        pytest.skip("test_native.py tests this processor's own instruction set")
    if not build.processor_flags() >= set(wanted) - {build.PAIRS}:
        pytest.skip("this processor lacks the instructions")
    # The cache's key leaves out $CXX, so a library with emulated instructions must stay out of it.
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    if build.PAIRS in wanted:
        settings["CXX"] = f"c++ -include '{HERE / 'emulated_bfloat16.h'}'"
    program = (
        "import sys, pytest; from mtp_jax.ops.native import build; "
        "from mtp_jax.ops.selfcheck.native import check_native; "
        f"build.instructions = lambda: {wanted}; "
        "sys.exit(check_native() or pytest.main(sys.argv[1:]))"
    )
    arguments = HERE / "test_native.py", "--noconftest", "-k", tests
    subprocess.run([sys.executable, "-c", program, *arguments], env=settings, check=True)
