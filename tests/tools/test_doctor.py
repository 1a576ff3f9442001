"""`mtp-jax doctor` passes a correct installation and checkpoint, and fails faulty ones."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.engine import kernel_cases
from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.engine.programs.decoded import Decoded
from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.selfcheck import cases, step_cases
from mtp_jax.ops.selfcheck.native import check_native
from mtp_jax.quant import LayerIndex
from mtp_jax.tools.doctor import large_arrays, promise

ROUNDED = Numerics(exact=False)
# With the pool of the built-in check, the checks of the demo as a checkpoint reuse its programs.
FEW_PROGRAMS = (
    *("--max-num-seqs", 1, "--max-num-batched-tokens", 64),
    *("--max-model-len", 512, "--num-speculative-tokens", 3),
    *("--num-gpu-blocks-override", 144, "--prefix-cache-memory-bytes", "128M", "--jobs", 1),
)
READ_AGAIN = (
    "16 of 16 when rescored; 5 of 5 when preempted; "
    "3 of 3 in a next turn that finds the answer cached"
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
    assert check_native() or in_xla == ["add_norm", "delta_keep", "draw", "score"]
    passed = [one["check"] for one in report["results"] if one["status"] == "ok"]
    assert passed.count("promise") == 4
    for one in report["results"]:
        assert one["check"] != "promise" or one["detail"].endswith(READ_AGAIN), one["detail"]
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


def one_bit_lower(scores):
    return scores.replace(logprob=np.nextafter(scores.logprob, -np.inf))


@pytest.mark.slow
def test_one_bit_that_depends_on_the_batch_fails(rig, monkeypatch):
    rig.reset(blocks=8)
    loop = rig.engine
    process = loop._process_decode

    def nudged(step):
        if len(step.plan.decoding) > 1:
            result = Decoded.unpacked(np.asarray(step.results))
            result = result.replace(scores=one_bit_lower(result.scores))
            step = replace(step, results=result.packed())
        return process(step)

    monkeypatch.setattr(loop, "_process_decode", nudged)
    results = promise.check_loaded_model(rig.llm, "the rig")
    assert [result.status for result in results] == ["ok", "FAILED"]


def scoring_is_off_by_a_bit(rig, monkeypatch):
    score = rig.runner.score_block
    monkeypatch.setattr(rig.runner, "score_block", lambda *x: one_bit_lower(score(*x)))


def resuming_forgets_the_penalties(rig, monkeypatch):
    sampler = rig.engine._sampler

    def forgetful(seq):
        own = sampler(seq)
        return own.replace(counts=0 * own.counts) if seq.token_ids else own

    monkeypatch.setattr(rig.engine, "_sampler", forgetful)


def decode_takes_no_snapshot(rig, monkeypatch):
    decode = rig.runner.decode

    def without_snapshots(batch):
        batch.words[:, batch.SNAPSHOT] = 0
        return decode(batch)

    monkeypatch.setattr(rig.runner, "decode", without_snapshots)


@pytest.mark.parametrize(
    ("plant", "way"),
    [
        (scoring_is_off_by_a_bit, "when rescored"),
        (resuming_forgets_the_penalties, "when preempted"),
        (decode_takes_no_snapshot, "in a next turn"),
    ],
)
def test_an_answer_that_changes_when_it_is_read_again_fails(rig, monkeypatch, plant, way):
    rig.reset(snapshots=8)
    monkeypatch.setattr(promise, "_PROMPT_LENGTHS", (5, 120, 63))
    plant(rig, monkeypatch)
    (result,) = promise.compare_outputs([promise.run_variant(rig.llm, "rig", promise.REFERENCE)])
    kept, total = re.search(rf"(\d+) of (\d+) {way}", result.detail).groups()
    assert (result.status, kept < total) == ("FAILED", True)
    assert result.detail.startswith("3 of 3 requests are bit-identical")


@pytest.mark.parametrize(
    "recipe",
    [
        partial(step_cases.mixture_case, 4, Router(2, True), (3, 64, 64), "bfloat16", ROUNDED),
        partial(step_cases.attention_step_case, 70, 2, (1, 1, 16), ROUNDED),
        partial(cases.delta_prefill_case, 3, (1, 1, 16, 16), ROUNDED),
        partial(step_cases.delta_step_case, 2, 2, (1, 1, 16, 16), ROUNDED),
    ],
    ids=["stack", "pool", "state in prefill", "state in decode"],
)
def test_an_offset_that_wraps_around_fails(monkeypatch, recipe):
    """The arrays are small here, and the planted fault keeps only four bits of an index."""

    def status(free_bytes=10**9):
        *_, result = large_arrays.compare_with_small(recipe, Kernels(), free_bytes, 500_000)
        return result.status

    assert (status(), status(free_bytes=10**5)) == ("ok", "skipped")
    attend = Kernels.attention_step

    def wrapping(kernels, pages, layer, gates, x, tables, *rest):
        return attend(kernels, pages, layer, gates, x, tables % 16, *rest)

    def wrapping_rows(place, operation):
        def run(*arguments):
            rows = arguments[place].replace(slots=arguments[place].slots % 16)
            return operation(*arguments[:place], rows, *arguments[place + 1 :])

        return run

    monkeypatch.setattr(Kernels, "attention_step", wrapping)
    monkeypatch.setattr(Kernels, "delta_prefill", wrapping_rows(3, Kernels.delta_prefill))
    monkeypatch.setattr(Kernels, "delta_step", wrapping_rows(5, Kernels.delta_step))
    monkeypatch.setattr(LayerIndex, "value", property(lambda index: index.place[0] % 16))
    assert status() == "FAILED"
