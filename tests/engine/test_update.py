"""After `update_weights` an engine is a fresh one on the new weights, with nothing compiled."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import CheckpointError, InputError
from mtp_jax.checkpoint.tensors import ArrayTensor
from testkit.rig import Rig, compilations, job
from testkit.tiny import CONFIGS, FP8_CONFIG, quantised, random_tensors, write_checkpoint

pytestmark = pytest.mark.usefixtures("padded", "rigs")
CONFIG = CONFIGS["qwen3_next"]
OLD = random_tensors(CONFIG)
NEW = {name: np.roll(tensor, 1, 0) for name, tensor in OLD.items()}


def behaviour(rig):
    """Outputs with their drafts. The prompt is long enough to be found in the prefix cache."""
    one = job(150, trace=True)
    return rig.llm.generate(one.ids, one.params)[0].outputs


def fresh(folder, tensors, config=CONFIG, **options):
    rig = Rig(write_checkpoint(folder, config, tensors), **{"dtype": "float32"} | options)
    rig.reset(k=2, blocks=8, snapshots=8)
    return rig


@pytest.mark.parametrize("given", ["folder", "arrays", "the head", "a folder with no head"])
def test_output_and_drafts_equal_a_fresh_engines(tmp_path, given):
    changed = {
        name: x
        for name, x in NEW.items()
        if "head" not in given or name.startswith("mtp.") == (given == "the head")
    }
    expected = behaviour(fresh(tmp_path / "new", OLD | changed))
    rig = fresh(tmp_path / "old", OLD)
    arrays = {name: jnp.asarray(x) for name, x in changed.items()}
    assert behaviour(rig) != expected
    if "folder" not in given:  # The first update from a device compiles the copies between arrays.
        rig.llm.update_weights({name: jnp.asarray(OLD[name]) for name in changed})
    folder = write_checkpoint(tmp_path / "update", CONFIG, changed)
    with compilations() as events:
        if given == "a folder with no head":
            with pytest.warns(UserWarning, match="the old one goes on drafting"):
                rig.llm.update_weights(folder)
        else:
            rig.llm.update_weights(folder if given == "folder" else arrays.items())
        for array in arrays.values():
            array.delete()  # As a trainer's next step would.
        assert (behaviour(rig), events) == (expected, [])


def in_float32(tensors, part=""):
    """These values do not fit in bfloat16."""
    return {name: x.astype("f4") * np.float32(1.001) for name, x in tensors.items() if part in name}


@pytest.mark.parametrize(
    ("part", "devices"),
    [("", 1), ("layers.1.mlp", 1), pytest.param("layers.0.mlp", 2, marks=pytest.mark.thorough)],
)
def test_a_float32_engine_takes_float32_arrays_without_rounding_them(tmp_path, part, devices):
    wide = in_float32(NEW, part)
    expected = behaviour(fresh(tmp_path / "new", OLD | wide, tensor_parallel_size=devices))
    rig = fresh(tmp_path / "old", OLD, tensor_parallel_size=devices)
    before = behaviour(rig)
    rig.llm.update_weights(wide)
    assert behaviour(rig) == expected != before
    with compilations() as events:
        rig.llm.update_weights(wide)
        assert (behaviour(rig), events) == (expected, [])
    rig.llm.update_weights(OLD)
    assert behaviour(rig) == before


def test_float32_arrays_that_do_not_fit_are_refused(tmp_path):
    rig = fresh(tmp_path, OLD)
    capacity = rig.runner.capacity
    rig.runner.capacity = replace(capacity, available_bytes=sum(capacity.parts.values()))
    before = behaviour(rig)
    with pytest.raises(InputError, match="convert them to bfloat16"):
        rig.llm.update_weights(in_float32(NEW))
    assert behaviour(rig) == before


@pytest.mark.slow
def test_fp8_on_a_mesh(tmp_path):
    old, _ = quantised(random_tensors(CONFIGS["broad"]))
    new = {name: np.roll(tensor, 1, 0) for name, tensor in old.items()}
    config = CONFIGS["broad"] | FP8_CONFIG
    rig = fresh(tmp_path / "old", old, config, tensor_parallel_size=2)
    expected = behaviour(fresh(tmp_path / "new", new, config, tensor_parallel_size=2))
    assert behaviour(rig) != expected
    with compilations() as events:
        rig.llm.update_weights(new)
        assert (behaviour(rig), events) == (expected, [])


def test_a_bad_update_changes_nothing(tmp_path, checkpoint):
    rig = fresh(tmp_path, OLD)
    name = "model.layers.1.mlp.experts.7.up_proj.weight"
    before = behaviour(rig)
    for bad, cause in [
        (NEW | {name: NEW[name].T}, "misshapen"),
        (quantised(NEW)[0], "compiled for bfloat16"),
        (NEW | {"optimizer.step": np.zeros(1)}, "unused tensors: optimizer.step"),
        (NEW | {name: [1.0]}, "JAX or NumPy array"),
        ({name: NEW[name]}, "missing tensors"),
        (checkpoint("qwen3_5"), "another model"),
        (None, "give a folder"),
        ([NEW[name]], "give a folder"),
        ({1: NEW[name]}, "give a folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            rig.llm.update_weights(bad)
    rig.llm.add_request("running", "a")
    with pytest.raises(RuntimeError, match="unfinished"):
        rig.llm.update_weights(NEW)
    rig.llm.abort_request("running")
    assert behaviour(rig) == before


def test_an_error_in_the_callers_generator_is_not_hidden(rig):
    with pytest.raises(TypeError, match="has no len"):
        rig.llm.update_weights((name, len(0)) for name in NEW)


def test_a_tied_matrix_may_come_under_both_names(tmp_path):
    tensors = random_tensors(CONFIGS["qwen3_5"])
    rig = fresh(tmp_path, tensors, CONFIGS["qwen3_5"])
    name = "model.language_model.embed_tokens.weight"
    rig.llm.update_weights({name: -tensors[name], "lm_head.weight": -tensors[name]})
    np.testing.assert_array_equal(rig.runner.weights["embed_tokens.weight"], -tensors[name])
    with pytest.raises(CheckpointError, match="is tied"):
        rig.llm.update_weights(tensors | {"lm_head.weight": -tensors[name]})


def test_an_update_that_breaks_off_cannot_generate_from_a_mix(tmp_path, monkeypatch):
    rig = fresh(tmp_path, OLD)
    slices = ArrayTensor.slices
    before = behaviour(rig)
    with monkeypatch.context() as patch:
        patch.setattr(ArrayTensor, "slices", lambda x: slices(x) if x.shape != (96, 192) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rig.llm.update_weights(NEW)
    with pytest.raises(RuntimeError, match="call it again"):
        behaviour(rig)
    rig.llm.update_weights(OLD)
    assert behaviour(rig) == before
