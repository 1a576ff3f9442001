"""`mtp-jax bench`, on the engine, on transformers and on a server."""

import json
import re
import shutil
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import httpx
import numpy as np
import pytest

from mtp_jax.engine.programs.decoded import Decoded
from mtp_jax.errors import InputError
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.tools.bench import server_timer
from mtp_jax.tools.bench.engine_timer import EngineTimer
from mtp_jax.tools.bench.profile import KernelTime, time_by_kernel
from mtp_jax.tools.bench.simulated_acceptance import correct_draft_counts
from mtp_jax.utils.endpoint import Endpoint
from testkit.gguf_models import FILES
from testkit.rig import job
from testkit.tiny import CONFIGS


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    """Measuring it takes seconds. The test of the GPU report runs the real measurement."""
    monkeypatch.setattr("mtp_jax.cli.bench.read_bandwidth", lambda: 1e10)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-sizes", "1,0"], "--batch-sizes"),
        (["--batch-sizes", "8", "--max-num-seqs", "4"], "--batch-sizes"),
        (["-k", "two"], "--drafts"),
        (["--url", "http://localhost", "-k", "2"], "--url"),
        (["--simulate-acceptance", "75"], "--simulate-acceptance"),
        (["--prefill-tokens", "100", "--max-model-len", "64"], "--prefill-tokens"),
        (["--json", "/no/such/folder/out.json"], "--json"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(run, flags, cause):
    code, out, err = run("bench", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "\x1b" not in err


@pytest.mark.slow
def test_bench_simulates_acceptance_and_says_so(run, rig, tmp_path):
    work = ("--batch-sizes", "1,2", "-k", "0,2", "--prefill-tokens", 64, "--context", 20)
    flags = ("--repeats", 1, "--simulate-acceptance", 0.75, "--json", tmp_path / "out.json")
    code, out, _ = run("bench", *rig.flags, *work, *flags)
    prefill, *rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (code, prefill["work"]) == (0, "prefill")
    assert "simulated acceptance of 0.75" in out
    assert [(row["batch"], row["k"]) for row in rows] == [(1, 0), (1, 2), (2, 0), (2, 2)]
    assert [row["tokens_per_step"] for row in rows] == [1, 1 + 0.75 + 0.75**2] * 2
    assert [row["simulated_acceptance"] for row in rows] == [None, 0.75] * 2


@pytest.mark.parametrize("k", [2, "auto"])
def test_simulated_acceptance_keeps_the_loop_a_step_ahead(rig, monkeypatch, k):
    timer = EngineTimer(rig.llm)
    engine = rig.engine
    process = engine._process_decode
    reads = []

    def watched(step):
        if engine.script:
            accepted = Decoded.unpacked(np.asarray(step.results)).accepted[0]
            reads.append((engine._pending is not None, step.k, int(accepted)))
        return process(step)

    monkeypatch.setattr(engine, "_process_decode", watched)
    chosen = cycle([2, 0, 2])
    monkeypatch.setattr(engine.chooser, "choose", lambda size, allowed: next(chosen))
    timer.decode([[1, 2, 3]], k, steps=12, acceptance=0.6)
    ahead, drafts, accepted = zip(*reads, strict=True)
    assert ahead == (True,) * 11 + (False,)
    assert accepted == tuple(map(min, drafts, correct_draft_counts(0.6, 12, 0)))
    assert (engine.k, engine.script, engine.runs_ahead) == (0, None, True)
    assert not rig.llm.has_unfinished_requests()


def test_bench_times_a_server(run, served, tmp_path):
    work = "--batch-sizes", "1,2", "--prefill-tokens", 16, "--steps", 5, "--repeats", 1
    before = served.metrics()["generation_tokens_total"]
    code, out, _ = run("bench", "--url", served.url + "/v1", *work, "--json", tmp_path / "out")
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert (code, [(x["work"], x["batch"]) for x in rows]) == (
        0,
        [("prefill", 1), ("decode", 1), ("decode", 2)],
    )
    assert served.metrics()["generation_tokens_total"] - before == 2 * (1 + 5 + 2 * 5)
    assert "roofline" not in out
    code, _, err = run("bench", "--url", served.url, "--prefill-tokens", 1000)
    assert (code, "cannot be timed: HTTP 400" in err) == (2, True)


def timer_of_a_server_that_replies(monkeypatch, body):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=body))
    monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=transport))
    return server_timer.ServerTimer(Endpoint("http://localhost", None, timeout=1))


@pytest.mark.parametrize(
    "body", [b"\xff", b"[]", b"{}", b'{"usage": 3}', b'{"usage": {"prompt_tokens": "3"}}']
)
def test_a_malformed_reply_is_the_servers_fault(monkeypatch, body):
    with pytest.raises(InputError, match="cannot be timed: its reply"):
        timer_of_a_server_that_replies(monkeypatch, body).prefill(4)


@pytest.mark.parametrize("bug", [ValueError, TypeError])
def test_a_bug_in_reading_a_reply_is_not_the_servers_fault(monkeypatch, bug):
    def broken(response):
        raise bug("a planted bug")

    monkeypatch.setattr(server_timer, "json_body", broken)
    with pytest.raises(bug, match=r"^a planted bug$"):
        timer_of_a_server_that_replies(monkeypatch, b"{}").prefill(4)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param("qwen3_next", "float32", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "bfloat16", marks=pytest.mark.thorough),
    ],
)
def test_bench_on_a_bare_config_beside_transformers(run, rigs, tmp_path, kind, dtype):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind]))
    model = (*rigs(kind, dtype).flags, "--model", tmp_path / "config.json")
    work = ("--batch-sizes", 1, "-k", 0, "--prefill-tokens", 64, "--repeats", 1, "--steps", 2)
    code, out, _ = run("bench", *model, *work, "--random-weights", "--transformers")
    assert code == 0
    assert "weights: random" in out
    assert len(re.findall(r" [\d.]+x", out)) == 2


def test_bench_does_not_give_transformers_a_gguf_file(run):
    code, _, err = run("bench", "--model", FILES["qwen3"], "--transformers")
    assert (code, "not a GGUF file" in err) == (2, True)


@pytest.mark.parametrize("without", [[], ["*.jinja"]])
def test_bench_asks_real_questions_with_or_without_a_chat_template(run, rig, tmp_path, without):
    folder = shutil.copytree(
        rig.folder, tmp_path / "model", ignore=shutil.ignore_patterns(*without)
    )
    work = ("--batch-sizes", 1, "-k", 2, "--prefill-tokens", 64, "--repeats", 1, "--steps", 2)
    code, out, _ = run("bench", *rig.flags, "--model", folder, *work)
    assert code == 0
    assert re.search(r"decode +1 +2 ", out)
    assert "simulated" not in out


def test_the_roofline_counts_only_the_experts_that_are_read(rig):
    layers = {path: x for path, x in rig.runner.weights.items() if path.startswith("layers")}
    sizes = {path: size_in_bytes(x) for path, x in layers.items()}
    experts = sum(size for path, size in sizes.items() if ".experts." in path)
    output = 272 * 96 * 2
    recurrent_state = 4 * 64 * 32 * 4
    cache = 2 * 2 * 32 * 4
    expected = sum(sizes.values()) - experts * 5 / 8 + output + 2 * recurrent_state + 100 * cache
    assert rig.runner.capacity.footprint.step_bytes(batch=1, k=0, context=100) == expected


def test_the_experts_that_a_step_reads_are_counted_and_the_output_stays(rig):
    one = job(9, temperature=0, logprobs=None, max_tokens=4)
    expected = rig.reference(one).outputs[0].token_ids
    rig.reset(blocks=2)
    timer = EngineTimer(rig.llm)
    seen = []
    with mock.patch.object(
        rig.llm, "step", lambda step=rig.llm.step: seen.append(step()) or seen[-1]
    ):
        assert timer.experts_read([one.prompt] * 2, 0, 3, None) == 3  # Equal tokens share theirs.
    assert seen[-1][0].outputs[0].token_ids[:4] == expected
    assert 3 < timer.experts_read([one.prompt, job(8).prompt], 0, 3, None) <= 6


def test_a_gpus_trace_is_summed_by_scope_and_kernel():
    """The trace is made up. The instructions are shortened from a compile for sm_90a."""
    hlo = """
  %mpmd_map.4 = f32[1] custom-call(%x), custom_call_target="mosaic_gpu_v2", metadata={op_name="jit(decode)/draft/eval_jaxpr/sample/draw/jit(draw)/threshold/mpmd_map"}
  ROOT %fusion.2 = f32[1] fusion(%y), kind=kLoop, metadata={op_name="jit(decode)/commit/slice"}
    """  # noqa: E501

    def event(name, nanoseconds, **stats):
        return SimpleNamespace(name=name, duration_ns=nanoseconds, stats=stats.items())

    def plane(name, line, *events):
        return SimpleNamespace(name=name, lines=[SimpleNamespace(name=line, events=events)])

    kernels = [event("kernel", 5000, hlo_op="mpmd_map.4")] * 6
    others = event("fusion_2", 4000, hlo_op="fusion.2"), event("MemcpyD2H", 2000)
    planes = [
        plane("/host:CPU", "python", event("launch", 9000, hlo_op="fusion.2")),
        plane("/device:GPU:0", "Stream #13(Compute)", *kernels, *others),
    ]
    assert time_by_kernel(SimpleNamespace(planes=planes), hlo, steps=2, gpu=True) == [
        KernelTime("draft/sample/draw", "threshold", launches=3, microseconds=15),
        KernelTime("commit", "XLA", launches=0.5, microseconds=2),
        KernelTime("", "MemcpyD2H", launches=0.5, microseconds=1),
    ]
    with pytest.raises(ValueError, match="recorded no kernel"):  # The host's times would mislead.
        time_by_kernel(SimpleNamespace(planes=planes[:1]), hlo, steps=2, gpu=True)
