"""`mtp-jax dump` and `mtp-jax diff`."""

import json
import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from rig import job
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[1]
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


@pytest.mark.slow
def test_a_dump_is_the_engines_own_and_matches_that_of_transformers(rig, run, diff, tmp_path):
    pytest.importorskip("transformers")
    ours = tmp_path / "ours"
    theirs = tmp_path / "theirs"
    assert run("dump", "--token-ids", TOKENS, "--out", ours, *rig.flags)[0] == 0
    tensors = load_file(ours)
    np.testing.assert_array_equal(tensors["logits"], rig.llm.logits(TOKENS))
    from reference import Reference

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
        assert (code, first, f" {3 + name.startswith('mtp')}, in 2 of 5" in shown) == (
            1,
            name,
            True,
        )
    narrow = {x: ours[x][None].astype(jnp.bfloat16) for x in names} | {"mine\x1b": np.zeros(1)}
    assert diff(ours, narrow)[:2] == (1, "embeddings")
    code, _, shown = diff(ours, narrow, "--tolerance", 0.05)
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
        (run("dump", *out), "either a prompt"),
        (run("dump", "--token-ids", "1,x", *out), "must be integers"),
        (run("dump", "--token-ids", "1," * 1025, *out), "at most 1024"),
    ]:
        assert (code, cause in shown, shown.count("\n")) == (2, True, 1), shown
