"""`mtp-jax doctor` passes a correct installation and checkpoint, and fails faulty ones."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.ops.kernels import OPERATIONS
from mtp_jax.ops.selfcheck.native import check_native
from mtp_jax.tools.doctor import kernel_cases, promise

# With the pool of the built-in check, the checks of the demo as a checkpoint reuse its programs.
FEW_PROGRAMS = (
    *("--max-num-seqs", 1, "--max-num-batched-tokens", 64),
    *("--max-model-len", 512, "--num-speculative-tokens", 3),
    *("--num-gpu-blocks-override", 144, "--prefix-cache-memory-bytes", "128M", "--jobs", 1),
)


@pytest.mark.hopper
@pytest.mark.xdist_group("doctor")
def test_the_demo_and_this_installation_pass(run, tmp_path):
    flags = *FEW_PROGRAMS, "--json", tmp_path / "out.json"
    code, out, _ = run("doctor", "--model", demo_folder(), *flags)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (code, report["ok"]) == (0, True), out
    found = {(one["check"], one["subject"].partition(":")[0]) for one in report["results"]}
    assert found >= {("time", name) for name in OPERATIONS}
    assert machine_unsupported_reason() or found >= {("twin", name) for name in OPERATIONS}
    details = [one["detail"] for one in report["results"] if one["check"] == "twin"]
    native = [detail for detail in details if detail.endswith("native")]
    assert check_native() or len(native) == len(kernel_cases.NATIVE)
    timed = [one for one in report["results"] if one["check"] == "time"]
    in_xla = [x["subject"].partition(":")[0] for x in timed if x["detail"].startswith("xla")]
    without_cpp = ["linear", "add_norm", "routed_experts", "mixture", "delta_keep"]  # Three in FP8.
    assert check_native() or in_xla == [*without_cpp, "draw", "score"]
    passed = [one["check"] for one in report["results"] if one["status"] == "ok"]
    assert passed.count("promise") == 4
    assert passed[-4:] == ["perplexity", "acceptance", "promise", "promise"]
    assert out.count("\n") == len(report["results"]) + 2


@pytest.mark.hopper
@pytest.mark.xdist_group("doctor")
@pytest.mark.parametrize(
    ("tensor", "check"),
    [("mtp.fc.weight", "acceptance"), ("model.embed_tokens.weight", "perplexity")],
)
def test_a_checkpoint_that_was_converted_wrongly_fails(run, tmp_path, tensor, check):
    folder = shutil.copytree(demo_folder(), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[tensor] = np.roll(tensors[tensor], tensors[tensor].shape[1] // 2, axis=1)
    save_file(tensors, folder / "model.safetensors")
    flags = *FEW_PROGRAMS, "--only", "perplexity,acceptance", "--json", tmp_path / "out.json"
    assert run("doctor", "--model", folder, *flags)[0] == 1
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert next(one["check"] for one in results if one["status"] == "FAILED") == check


@pytest.mark.slow
def test_one_bit_that_depends_on_the_batch_fails(rig, monkeypatch):
    rig.reset(blocks=8)
    loop = rig.engine
    read = loop._read

    def nudged(step, results):
        result, seconds = read(step, results)
        if len(step.plan.decoding) > 1:
            logprob = np.nextafter(result.scores.logprob, -np.inf)
            result = result.replace(scores=result.scores.replace(logprob=logprob))
        return result, seconds

    monkeypatch.setattr(loop, "_read", nudged)
    results = promise.check_loaded_model(rig.llm, "the rig")
    assert [result.status for result in results] == ["ok", "FAILED"]
