"""`mtp-jax doctor` passes what is sound and fails what is not."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax import LLM
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.engine.kernel_selection import machine_unsupported_reason, native_unsupported_reason
from mtp_jax.ops.kernels import OPERATIONS
from mtp_jax.tools.doctor import kernels, promise

pytestmark = [pytest.mark.hopper, pytest.mark.xdist_group("doctor")]
FEW_PROGRAMS = (
    *("--max-num-seqs", 1, "--max-num-batched-tokens", 64),
    *("--max-model-len", 512, "--num-speculative-tokens", 3),
)


def test_the_demo_and_this_installation_pass(run, tmp_path):
    flags = *FEW_PROGRAMS, "--json", tmp_path / "out.json"
    code, out, _ = run("doctor", "--model", demo_folder(), *flags)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (code, report["ok"]) == (0, True), out
    found = {(one["check"], one["subject"].partition(":")[0]) for one in report["results"]}
    assert found >= {("time", name) for name in OPERATIONS}
    assert machine_unsupported_reason() or found >= {("twin", name) for name in OPERATIONS}
    details = [one["detail"] for one in report["results"] if one["check"] == "twin"]
    assert native_unsupported_reason() or sum(x.endswith("native") for x in details) == len(
        kernels.NATIVE
    )
    timed = [one for one in report["results"] if one["check"] == "time"]
    in_xla = [x["subject"].partition(":")[0] for x in timed if x["detail"].startswith("xla")]
    without_cpp = ["linear", "add_norm", "routed_experts", "mixture", "delta_keep"]  # Three in FP8.
    assert native_unsupported_reason() or in_xla == [*without_cpp, "draw", "score"]
    passed = [one["check"] for one in report["results"] if one["status"] == "ok"]
    assert passed.count("promise") == 4
    assert passed[-4:] == ["perplexity", "acceptance", "promise", "promise"]
    assert out.count("\n") == len(report["results"]) + 2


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


def test_one_bit_that_depends_on_the_batch_fails(monkeypatch):
    llm = LLM(
        max_num_seqs=2, max_num_batched_tokens=64, max_model_len=512, num_speculative_tokens=0
    )
    read = llm._engine._read

    def nudged(flight, results):
        result, seconds = read(flight, results)
        if len(flight.plan.decoding) > 1:
            logprob = np.nextafter(result.scores.logprob, -np.inf)
            result = result.replace(scores=result.scores.replace(logprob=logprob))
        return result, seconds

    monkeypatch.setattr(llm._engine, "_read", nudged)
    assert [result.status for result in promise.run_loaded(llm, "the demo")] == ["ok", "FAILED"]
