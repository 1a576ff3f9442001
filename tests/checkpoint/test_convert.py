"""Conversion to Orbax and back, and the export of a head: nothing else changes by a bit."""

import json
import os
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint import convert
from mtp_jax.checkpoint.contents import Contents, list_tensors
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.head import export_head, read_head
from mtp_jax.model.network import weight_shapes
from mtp_jax.quant import dequantize
from testkit import DATA
from testkit.full_disk import run_with_small_files
from testkit.shipped import files_in, tensors_in, write_shipped


def weights(folder, **options):
    return LLM(folder, max_model_len=64, **options)._engine._runner.weights


def random_head(config):
    rng = np.random.default_rng(1)
    shapes = weight_shapes(config)
    return {x: rng.normal(0, 0.1, shapes[x]).astype("f4") for x in shapes if x.startswith("mtp.")}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """An FP8 checkpoint, and the same in Orbax."""
    source = write_shipped(tmp_path_factory.mktemp("source"), "broad", fp8=True)
    target = tmp_path_factory.mktemp("orbax")
    convert.convert(Contents.of(source), target, "orbax")
    return source, target


def test_there_and_back_returns_every_file_and_tensor(pair, run, tmp_path):
    source, orbax = pair
    assert not list(orbax.glob("*.safetensors*"))
    assert json.loads((orbax / "orbax.json").read_text())["version"] == 1
    assert run("convert", "--model", orbax, "-o", tmp_path / "back", "--to", "safetensors")[0] == 0
    assert files_in(tmp_path / "back") == files_in(source)
    assert [file.name for file in tmp_path.iterdir()] == ["back"]


@pytest.mark.parametrize("devices", [1, 4])
def test_orbax_opens_on_any_mesh_with_the_same_weights(pair, devices):
    theirs, ours = (jax.tree.leaves(weights(x, tensor_parallel_size=devices)) for x in pair)
    for a, b in zip(theirs, ours, strict=True):
        assert (a.sharding, a.dtype) == (b.sharding, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def test_an_index_written_on_windows_is_copied_unchanged(pair, tmp_path):
    source = shutil.copytree(pair[0], tmp_path / "in")
    index = source / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=2), newline="\r\n")
    convert.convert(Contents.of(source), tmp_path / "out", "safetensors")
    assert files_in(tmp_path / "out") == files_in(source)


def test_a_stored_folder_of_version_1_opens():
    tensors = list_tensors(DATA / "stored" / "orbax-1")
    assert {name: (x.dtype, x.whole().tolist()) for name, x in tensors.items()} == {
        "model.norm.weight": ("BF16", [1.5, -2]),
        "model.layers.0.mlp.up_proj.weight": ("F8_E4M3", [[448, 0.25]]),
    }


def test_a_damaged_or_later_folder_is_refused(pair, tmp_path):
    def edit(old, new):
        return lambda x: (x / "orbax.json").write_text(
            (x / "orbax.json").read_text().replace(old, new)
        )

    def truncate(folder):
        for file in (folder / "orbax").rglob("d/*"):
            file.write_bytes(file.read_bytes()[:9])

    for at, (damage, cause) in enumerate([
        (edit('"version":1', '"version":2'), "from a later mtp-jax"),
        (edit('"shard":"outside', '"shard":"../outside'), "not the name of a file"),
        (edit('"part":1,', '"part":0,'), "does not hold"),
        (lambda x: shutil.rmtree(x / "orbax" / "1"), "is missing"),
        (truncate, "is damaged"),
    ]):  # fmt: skip
        folder = shutil.copytree(pair[1], tmp_path / str(at))
        damage(folder)
        with pytest.raises(CheckpointError, match=cause):
            weights(folder)


def test_nothing_is_overwritten_or_left_half_written(pair, run, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("Mine.")
    monkeypatch.setattr(convert, "write_shards", lambda *_: (tmp_path / "no" / "space").read_text())
    for target, cause in [
        (tmp_path / "mine", "exists already"),
        (tmp_path / "mine" / "notes", "exists already"),
        (pair[0] / "inside", "inside the model's folder"),
        (tmp_path / "new", "space"),
    ]:
        code, _, err = run("convert", "--model", pair[0], "-o", target, "--to", "safetensors")
        assert (code, cause in err) == (2, True), err
    assert (files_in(tmp_path), len(list(tmp_path.iterdir()))) == ({"mine/notes": b"Mine."}, 1)


@pytest.mark.parametrize(
    ("fp8", "head", "sharded"),
    [(True, True, True), (False, True, False), (True, False, True), (False, False, False)],
)
def test_an_export_changes_only_the_head(tmp_path, fp8, head, sharded):
    source = write_shipped(tmp_path / "in", "qwen3_5_moe", fp8=fp8, head=head, sharded=sharded)
    contents = Contents.of(source)
    config = read_config(source)
    out = tmp_path / "out"
    if head:
        loaded = weights(source)
        for path, values in read_head(contents, config).items():
            np.testing.assert_array_equal(values, dequantize(loaded[path]))
    new = random_head(config)
    export_head(contents, config, new, out)

    before = tensors_in(source)
    after = tensors_in(out)
    ours = {name for name in after if name.startswith("mtp.")}
    assert {name for name in before | after if before.get(name) != after.get(name)} == ours
    assert all(after[name][:3] == before[name][:3] for name in ours & before.keys())
    assert (after["mtp.layers.0.self_attn.q_proj.weight"][1] == "F8_E4M3") == fp8
    old = files_in(source)
    files = files_in(out)
    allowed = {after[name][0] for name in ours}
    allowed |= set() if head else {"config.json", "model.safetensors.index.json"}
    assert {name for name in old | files if old.get(name) != files.get(name)} <= allowed
    published = json.loads(files["config.json"])
    assert published["text_config"]["mtp_num_hidden_layers"] == 1
    if fp8 and not head:
        assert "mtp.fc" in published["quantization_config"]["modules_to_not_convert"]
    loaded = weights(out, num_speculative_tokens=1)
    for path, values in new.items():
        np.testing.assert_allclose(
            dequantize(loaded[path]).astype("f4"), values, rtol=0.07, atol=1e-5
        )


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_exported_weights_are_as_readable_as_any_new_file(checkpoint, tmp_path, umask, mode):
    source = checkpoint("qwen3_next")
    config = read_config(source)
    before = os.umask(umask)
    try:
        export_head(Contents.of(source), config, random_head(config), tmp_path / "out")
    finally:
        after = os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {mode}
    assert after == umask


def test_transformers_loads_an_exported_head(checkpoint, tmp_path):
    from testkit.reference import Reference

    source = checkpoint("qwen3_next")
    config = read_config(source)
    new = random_head(config)
    export_head(Contents.of(source), config, new, tmp_path / "out")
    theirs = [x.detach().numpy() for x in Reference(tmp_path / "out").head.parameters()]
    for path, values in new.items():
        rounded = np.asarray(values.astype(jax.numpy.bfloat16), "f4")
        assert any(np.array_equal(rounded, x) for x in theirs), path


@pytest.mark.slow
def test_a_failed_write_to_orbax_is_not_an_internal_error(checkpoint, tmp_path):
    command = "convert", "--model", checkpoint("qwen3_5"), "-o", tmp_path / "out", "--to", "orbax"
    done = run_with_small_files(*command)
    assert done.stderr == f"mtp-jax: error: cannot write {tmp_path / 'out'}: File too large\n"
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


def test_a_save_that_cannot_fit_is_not_begun(pair, run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=99))
    code, _, err = run("convert", "--model", pair[0], "-o", tmp_path / "out", "--to", "orbax")
    assert err == f"mtp-jax: error: cannot write {tmp_path / 'out'}: No space left on device\n"
    assert (code, list(tmp_path.iterdir())) == (2, [])
