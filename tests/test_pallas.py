"""The Pallas kernel: interpreted with race detection if there is no GPU, and compiled for one."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from delta import check_replay
from h100 import compile_for_h100, spilled_bytes
from rig import Rig, job, varied
from tiny import PUBLISHED

from mtp_jax import LLM
from mtp_jax.config import parse_config
from mtp_jax.engine.capacity import size_in_bytes
from mtp_jax.engine.decode import DecodeBatch, decode
from mtp_jax.engine.state import Setup, empty_state
from mtp_jax.model.network import weight_shapes
from mtp_jax.ops.kernels import Kernels

RECENT = jax.__version_info__ >= (0, 11, 2)
INTERPRETED = jax.default_backend() == "cpu"
needs_recent_jax = pytest.mark.skipif(not RECENT, reason="Pallas needs jax 0.11.2 (Python 3.12)")


def assert_no_race():
    if INTERPRETED and jax.__version_info__ < (0, 12):  # Later versions raise.
        from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races

        assert not get_races().races_found


@needs_recent_jax
def test_the_kernel_replays_what_was_accepted():
    check_replay(Kernels(pallas=True, interpret=INTERPRETED).delta_step)
    assert_no_race()


@needs_recent_jax
def test_generating_through_the_kernel_keeps_the_promise(rigs):
    xla, jobs = (
        rigs("qwen3_5", "float32"),
        [job(n, max_tokens=7, temperature=0) for n in (3, 70, 9)],
    )
    pallas = Rig(xla.folder, dtype="float32", kernels="pallas")
    pallas.begin(jobs)
    with pallas.decoding_padded_to(4):
        outs = pallas.check(jobs, varied(2), k=2)
    assert_no_race()
    totals = [xla.reference(one).outputs[0].cumulative_logprob for one in jobs]
    assert [out.token_ids for out in outs] == [xla.reference(j).outputs[0].token_ids for j in jobs]
    assert [out.cumulative_logprob for out in outs] == pytest.approx(totals, abs=1e-4)
    assert [out.cumulative_logprob for out in outs] != totals  # The kernel sums in its own order.


@needs_recent_jax
def test_a_decode_step_compiles_for_h100_in_place_and_without_spills(tmp_path, monkeypatch):
    """One DeltaNet layer, one attention layer and the head, at Qwen3-Next-80B's sizes."""
    published = json.loads((PUBLISHED / "Qwen3-Next-80B-A3B-Instruct/config.json").read_text())
    config = parse_config(published)
    config = replace(config, full_attention=(False, True), mlps=config.mlps[:2])
    setup = Setup(config, "bfloat16", Kernels(pallas=True))
    weights = {
        path: jax.ShapeDtypeStruct(shape, "uint16" if ".experts." in path else "bfloat16")
        for path, shape in weight_shapes(config).items()
    }
    state, rows = jax.eval_shape(partial(empty_state, setup, 257, 4096)), np.zeros(8, np.int32)
    batch = DecodeBatch(rows, np.zeros((8, 512), np.int32), np.zeros((8, 2), np.int32), rows > 0)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    compiled = compile_for_h100(partial(decode, setup), (weights, state, batch), donate=1)

    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= size_in_bytes(state)
    assert memory.temp_size_in_bytes < size_in_bytes(state.slots.memory) / 4
    (ptx,) = tmp_path.glob("*.ptx")
    assert "delta_step" in ptx.read_text()
    assert spilled_bytes(ptx) == 0


def test_pallas_never_falls_back(checkpoint):
    cause = "multiple of 64" if RECENT else "jax 0.11.2 or newer"
    with pytest.raises(ValueError, match=cause):
        LLM(checkpoint("qwen3_5"), kernels="pallas", hf_overrides={"linear_value_head_dim": 48})
