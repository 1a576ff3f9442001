"""`mtp-jax dump` and `mtp-jax diff`."""

import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.limits import BLOCK
from mtp_jax.ops.kernels import Kernels
from mtp_jax.oracle.dumps import record
from testkit import ROOT
from testkit.rig import chosen_logprobs, job

TOKENS = job(70).prompt


@pytest.fixture
def diff(run, tmp_path):
    def call(ours, theirs, *flags, metadata=None):
        files = [tmp_path / name for name in ("first", "second", "report")]
        save_file(ours, files[0])
        save_file(theirs, files[1], metadata)
        code, out, err = run("diff", *files[:2], "--json", files[2], *flags)
        return code, code != 2 and json.loads(files[2].read_text())["first_departure"], out + err

    return call


@pytest.fixture
def dump(rig, run, tmp_path):
    def call(tokens, *flags):
        file = tmp_path / "dump"
        code, _, err = run("dump", "--token-ids", tokens, "--out", file, *rig.flags, *flags)
        assert code == 0, err
        return load_file(file)

    return call


@pytest.mark.slow
@pytest.mark.parametrize("prefilled", [1, 60, 64, 69])
def test_a_dump_through_decode_agrees_with_one_through_prefill(dump, diff, prefilled):
    plain = dump(TOKENS)
    decoded = dump(TOKENS, "--decode-from", prefilled)
    assert {name: (x.shape, x.dtype) for name, x in decoded.items()} == {
        name: (x.shape, x.dtype) for name, x in plain.items()
    }
    assert diff(plain, decoded, "--tolerance", 1e-4)[:2] == (0, None)
    np.testing.assert_array_equal(decoded["logits"][:prefilled], plain["logits"][:prefilled])


@pytest.mark.slow
def test_a_dump_through_prefill_or_decode_has_the_bits_of_generation(rig, dump):
    one = job(60)
    (out,) = rig.reference(one).outputs
    tokens = one.prompt + out.token_ids[:-1]

    def logprobs(*flags):
        logits = dump(tokens, *flags)["logits"][len(one.prompt) - 1 :]
        score = jax.jit(rig.runner.setup.kernels.score)
        return score(logits, np.array(out.token_ids), np.ones(len(logits), bool)).logprob.tolist()

    assert logprobs("--decode-from", len(one.prompt)) == chosen_logprobs(out) == logprobs()


@pytest.mark.slow
def test_a_fault_in_a_decode_kernel_shows_at_its_layer(dump, diff, monkeypatch):
    """Layer 0 is a DeltaNet, and layer 1 is the first with attention."""
    correct = dump(TOKENS)
    attention_step = Kernels.attention_step

    def faulty(*arguments):
        pages, out = attention_step(*arguments)
        is_decode = len(out) < BLOCK
        return pages, out * 1.01 if is_decode else out

    monkeypatch.setattr(Kernels, "attention_step", faulty)
    # Programs of their own, since the shared ones have been traced with the correct kernel.
    for name in ("_prefill", "_decode"):
        function = getattr(record, f"_record{name}")
        monkeypatch.setattr(record, name, record.program(function, stateful=True))
    assert diff(correct, dump(TOKENS), "--tolerance", 0)[:2] == (0, None)
    code, first, shown = diff(correct, dump(TOKENS, "--decode-from", 66))
    assert (code, first) == (1, "layers.1.mixer")
    assert "layers.1.mixer: from token 66, in 4 of 70 tokens" in shown


@pytest.mark.slow
def test_a_dump_is_the_engines_own_and_matches_that_of_transformers(rig, run, diff, tmp_path):
    pytest.importorskip("transformers")
    ours = tmp_path / "ours"
    theirs = tmp_path / "theirs"
    assert run("dump", "--token-ids", TOKENS, "--out", ours, *rig.flags)[0] == 0
    tensors = load_file(ours)
    np.testing.assert_array_equal(tensors["logits"], rig.llm.logits(TOKENS))
    from testkit.reference import Reference

    head = Reference(rig.folder).draft_logits(TOKENS, 1)[0]
    np.testing.assert_allclose(tensors["mtp.logits"][-1], head, atol=1e-3)
    names = {name.rpartition(".")[2] for name in tensors}
    assert [x for x in names if f"{x}`" not in (ROOT / "docs" / "porting.md").read_text()] == []

    runpy.run_path(ROOT / "examples" / "dump_from_transformers.py")["dump"](
        rig.folder, ours, theirs
    )
    assert {x for x in tensors if not x.startswith("mtp.")} == load_file(theirs).keys()
    assert diff(tensors, load_file(theirs))[:2] == (0, None)

    other = "--hf-overrides", '{"rope_theta": 500}'
    assert run("dump", "--token-ids", TOKENS, "--out", theirs, *rig.flags, *other)[0] == 0
    assert diff(tensors, load_file(theirs))[:2] == (1, "layers.1.mixer")


@pytest.mark.thorough
def test_bfloat16_departs_only_where_it_is_wrong(run, tmp_path):
    torch = pytest.importorskip("torch")
    from_transformers = runpy.run_path(ROOT / "examples" / "dump_from_transformers.py")["dump"]
    ours = tmp_path / "ours"
    theirs = tmp_path / "theirs"

    def first_departure(*flags):
        run("diff", ours, theirs, "--json", tmp_path / "report", *flags)
        return json.loads((tmp_path / "report").read_text())["first_departure"]

    for prompt in ("Hi", "Close the file.", "def read(path): return open(path).read()\n" * 8):
        assert run("dump", prompt, "--out", ours)[0] == 0
        from_transformers(demo_folder(), ours, theirs, torch.bfloat16)
        assert first_departure() is None
        assert first_departure("--dtype", "float32", "--tolerance", 0.005) is not None
    for key, value, layer in (
        ("rope_theta", 1e6, "layers.3.mixer"),
        ("norm_topk_prob", False, "mlp"),
    ):
        overrides = json.dumps({key: value})
        assert run("dump", prompt, "--out", ours, "--hf-overrides", overrides)[0] == 0
        assert first_departure().endswith(layer)


def test_the_first_to_depart_is_named_in_the_order_of_computing(diff):
    names = ["embeddings", "layers.2.state", "layers.2.mixer", "layers.2.mlp", "layers.10.mixer"]
    names += ["hidden", "logits", "mtp.mixer", "mtp.logits"]
    rng = np.random.default_rng(0)
    ours = {x: rng.normal(size=(5, 8, 2)[: 2 + ("state" in x)]).astype("f4") for x in names}
    for at, name in enumerate(names):
        theirs = {x: ours[x].copy() for x in names}
        for later in names[at:]:
            theirs[later][3:] *= 1.01 if at else np.nan
        code, first, shown = diff(ours, theirs)
        assert (code, first) == (1, name)
        assert f" {4 if name.startswith('mtp') else 3}, in 2 of 5" in shown
    narrow = {x: ours[x][None].astype(jnp.bfloat16) for x in names} | {"mine\x1b": np.zeros(1)}
    assert diff(ours, narrow, "--dtype", "float32")[:2] == (1, "embeddings")
    code, _, shown = diff(ours, narrow)
    assert (code, "Not compared: mine\\x1b" in shown) == (0, True)


def test_experts_may_come_in_any_order_but_shapes_must_agree(diff):
    ours = {"layers.0.experts": np.array([[1, 2], [3, 4]])}
    assert diff(ours, {"layers.0.experts": np.array([[2, 1], [3, 4]])})[0] == 0
    assert diff(ours, {"layers.0.experts": np.array([[2, 1], [3, 5]])}, "--tolerance", 9)[0] == 1
    assert "shapes are" in diff(ours, {"layers.0.experts": np.array([[1, 2]])})[2]


def test_a_mistake_is_one_line(run, diff, tmp_path):
    ours = {"token_ids": np.array([1]), "logits": np.ones((1, 2))}
    (tmp_path / "text").write_text("not tensors")
    out = "--out", tmp_path / "out"
    for (code, _, shown), cause in [
        (diff(ours, ours | {"token_ids": np.array([2])}), "different tokens"),
        (diff(ours, {"other": np.ones(1)}), "share no tensor"),
        (diff(ours, ours, metadata={"format": "mtp-jax dump", "version": "2"}), "later release"),
        (run("diff", tmp_path / "text", tmp_path / "first"), "not a whole safetensors"),
        (diff(ours, ours, "--dtype", "int4"), "--dtype must be"),
        (diff(ours, ours, "--dtype", "fp8", metadata={"noise.fp8": '{"a": [1]}'}), "two numbers"),
        (run("dump", *out), "either a prompt"),
        (run("dump", "--token-ids", "1,x", *out), "must be integers"),
        (run("dump", "--token-ids", "1," * 1025, *out), "at most 1024"),
        (run("dump", "--token-ids", "", *out), "must be integers"),
        (run("dump", "--token-ids", "1,2", "--decode-from", 0, *out), "from 1 to 2"),
        (run("dump", "--token-ids", "1,2", "--decode-from", 3, *out), "from 1 to 2"),
        (diff(ours, ours | {"logits": np.ones((1, 2), jnp.float8_e4m3fn)}), "as float32"),
        (diff(ours, ours | {"token_ids": np.ones(1, jnp.float8_e4m3fn)}), "as int32"),
    ]:
        assert (code, cause in shown, shown.count("\n")) == (2, True, 1), shown


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_an_internal_error_is_not_reported_as_a_mistake(run, tmp_path, monkeypatch, error):
    def broken(*arguments):
        raise error("a bug")

    monkeypatch.setattr("mtp_jax.oracle.dumps.noise._relative_error", broken)
    ours = {"logits": np.ones((1, 2))}
    save_file(ours, tmp_path / "dump")
    code, _, err = run("diff", tmp_path / "dump", tmp_path / "dump")
    assert code == 70
    assert "Traceback" in err
