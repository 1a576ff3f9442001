"""The engine takes only the device memory that is free, and gives its own back at once."""

import gc
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from mtp_jax import LLM, SamplingParams
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.random_weights import RandomCheckpoint
from mtp_jax.engine.memory import capacity as capacity_module
from mtp_jax.engine.memory import devices
from mtp_jax.model.sharding import module_of, sharded_axis
from mtp_jax.quant import dequantize
from mtp_jax.tools.doctor.checkpoint import small_engine
from testkit.deployments import NEXT, planned
from testkit.tiny import FP8_CONFIG


@pytest.fixture
def cards(monkeypatch):
    """Makes JAX see cards with those statistics, of which it has reserved 0.9."""

    def install(*statistics):
        fakes = [SimpleNamespace(memory_stats=one.copy) for one in statistics]
        monkeypatch.setattr(jax, "local_devices", lambda: fakes)

    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, card: put(x))
    for name in ("MEM_FRACTION", "PREALLOCATE", "ALLOCATOR"):
        monkeypatch.delenv(f"XLA_PYTHON_CLIENT_{name}", raising=False)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    return install


IDLE = {"bytes_limit": 900, "pool_bytes": 900, "bytes_in_use": 0}


def test_the_fraction_of_memory_is_of_the_card_and_not_of_what_jax_reserved(cards, monkeypatch):
    cards(IDLE)
    assert devices.gpu_bytes(0.9) == 900
    cards({"bytes_limit": 750})
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "")
    assert devices.gpu_bytes(0.375) == 375
    with pytest.warns(UserWarning, match="reserved 0.75"):
        assert devices.gpu_bytes(0.9) == 750


@pytest.mark.parametrize(
    ("busy", "free"),
    [({"bytes_in_use": 400}, 500), ({"pool_bytes": 590, "bytes_in_use": 10}, 580)],
    ids=["in this process", "in another"],
)
def test_memory_that_is_in_use_on_any_card_is_left_alone(cards, busy, free):
    cards(IDLE, IDLE | busy)
    assert devices.gpu_bytes(0.9, devices=1) == 900
    assert devices.gpu_bytes(0.4, devices=2) == 400
    with pytest.warns(UserWarning, match="another process or another LLM"):
        assert devices.gpu_bytes(0.9, devices=2) == free


@pytest.mark.parametrize(("name", "value"), [("PREALLOCATE", "false"), ("ALLOCATOR", "cuda_async")])
def test_a_pool_that_grows_on_demand_is_no_limit(cards, monkeypatch, name, value):
    monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name}", value)
    cards(IDLE | {"pool_bytes": 2})
    assert devices.gpu_bytes(0.9) == 900


def test_doctor_keeps_a_checkpoints_pool_small():
    options = small_engine({"model": NEXT, "hf_overrides": FP8_CONFIG})
    parts = planned("80B-FP8-1xH200", **options)[2].parts
    assert 0 < parts["snapshots"] < parts["KV pool"] + parts["snapshots"] < 1.5e9


def test_256_requests_of_the_80b_leave_room_for_their_context():
    capacity = planned("80B-FP8-1xH200", max_num_seqs=256, num_speculative_tokens="auto")[2]
    assert capacity.workspace_bytes < 7e9
    assert capacity.pages * 64 // 256 > 2300


def test_a_bug_in_the_search_for_remedies_is_not_hidden(monkeypatch):
    def size(options, footprint, gpu_bytes):
        if footprint.devices > 1:
            raise ValueError("planted")
        return real(options, footprint, gpu_bytes)

    real = capacity_module._size
    monkeypatch.setattr(capacity_module, "_size", size)
    with pytest.raises(ValueError, match="planted"):
        planned("80B-FP8-1xH200", max_num_seqs=2048)


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["dropped", "closed"])
def test_memory_is_freed_without_the_garbage_collector(rig, ending):
    def started():
        """It has finished one request, and has a step of another in flight."""
        llm = LLM(rig.folder, dtype="float32", num_speculative_tokens=2, **rig.sizes)
        llm.generate("a", SamplingParams(max_tokens=4))
        llm.add_request("unfinished", "b", SamplingParams(max_tokens=99, ignore_eos=True))
        llm.step()
        llm.step()
        return llm

    started().close()  # Compiling leaves some constants behind.
    before = live_bytes()
    llm = started()
    assert live_bytes() > before + llm._engine._runner.capacity.parts["KV pool"]
    if ending == "closed":
        llm.close()
    else:
        del llm
    assert live_bytes() == before


def test_a_closed_llm_says_so(rig):
    llm = LLM(rig.folder, **rig.sizes)
    llm.close()
    llm.close()
    for use in (lambda: llm.generate("a"), lambda: llm.add_request("0", "a"), llm.step, llm.stats):
        with pytest.raises(RuntimeError, match="has been closed"):
            use()


def test_random_weights_are_made_on_the_devices_and_alike_on_a_mesh(checkpoint, monkeypatch):
    source = RandomCheckpoint(read_config(checkpoint("qwen3_next.fp8")), "bfloat16")
    monkeypatch.delattr(np.random, "default_rng")
    whole = dict(source.weights(None))
    sharded = dict(source.weights(devices.make_mesh(2)))
    for path, weight in whole.items():
        values = np.asarray(dequantize(weight), np.float32)
        assert values.size < 1000 or 0.9 < values.std() * values.shape[-1] ** 0.5 < 1.1, path
        regrouped = module_of(path) in ("in_proj_qkv", "conv1d", "k_proj", "v_proj")
        if not (regrouped and sharded_axis(path) == 0):
            np.testing.assert_array_equal(
                np.asarray(dequantize(sharded[path]), np.float32), values, path
            )
    gate = dequantize(whole["layers.0.mlp.shared_expert.gate_proj.weight"])
    up = dequantize(whole["layers.0.mlp.shared_expert.up_proj.weight"])
    assert not np.array_equal(gate, up)
