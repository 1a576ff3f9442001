"""`doctor` reports each result as it comes, whatever becomes of the other checks."""

import json
import os
import sys
import time
import warnings
from dataclasses import replace
from functools import partial

import pytest

from mtp_jax.cli import doctor
from mtp_jax.engine import kernel_cases
from mtp_jax.engine.options import Options
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native.build import Unavailable
from mtp_jax.tools.doctor import promise
from mtp_jax.tools.doctor import run as doctor_run
from mtp_jax.tools.doctor.kernels import compare_with_reference
from mtp_jax.tools.doctor.result import ok_or_failed
from mtp_jax.tools.doctor.run import CHECKS, DEFAULT_CHECKS, Plan, Settings, make_plan
from mtp_jax.tools.doctor.workers import Stage, Task, run_stage


def passes(name):
    yield ok_or_failed("twin", name, True, str(os.getpid()))


def aborts():
    yield "the kernel that aborts"
    print("Mosaic could not launch \x1b[2J", file=sys.stderr, flush=True)
    os.abort()


def raises():
    warnings.warn("it is about to fail", stacklevel=1)
    yield "the kernel that raises"
    raise RuntimeError("an illegal address")


def hangs():
    yield from passes("before the hang")
    time.sleep(600)


def reads_the_report(file):
    deadline = time.monotonic() + 60
    while '"first"' not in file.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    yield ok_or_failed("twin", "the report so far", True, file.read_text())


def task(run, *arguments, **options):
    return Task("twin", "a kernel", partial(run, *arguments), **options)


@pytest.mark.slow
def test_a_crash_hides_no_other_result(run, tmp_path, monkeypatch):
    file = tmp_path / "out.json"
    tasks = [task(passes, "first"), task(reads_the_report, file), task(aborts), task(raises)]
    plan = Plan({"device": "cpu", "jax": "0"}, [], [Stage([*tasks, task(passes, "last")])])
    monkeypatch.setattr(doctor, "plan_in_worker", lambda settings: plan)
    code, out, err = run("doctor", "--json", file)
    report = json.loads(file.read_text())
    first, so_far, aborted, raised, last = report["results"]
    assert (code, report["ok"], report["complete"]) == (1, False, True)
    assert [x["status"] for x in report["results"]] == ["ok", "ok", "FAILED", "FAILED", "ok"]
    assert json.loads(so_far["detail"]) == report | {"complete": False, "results": [first]}
    assert "the kernel that aborts: its process ended with SIGABRT: Mosaic could not" in out
    assert "\x1b" not in out + err
    assert "Traceback" in err
    assert "could not launch" in aborted["log"]
    assert (raised["subject"], "Traceback" in raised["log"]) == ("the kernel that raises", True)
    assert "warning: it is about to fail" in err
    assert first["detail"] != last["detail"] != str(os.getpid())


def test_a_bug_in_planning_is_not_reported_as_the_users_mistake():
    def broken_drafter():
        raise ValueError("a planted bug")

    settings = Settings({}, frozenset(CHECKS), make_drafter=broken_drafter)
    with pytest.raises(ValueError, match="a planted bug"):  # A worker reports this as a failure.
        list(doctor_run._plan_or_input_error(settings))


def test_a_kernel_that_raises_keeps_its_traceback():
    def finish(result):
        raise TypeError("a planted bug")

    case = replace(kernel_cases.SMALL[0](), finish=finish)
    _, result = compare_with_reference("twin", lambda: case, Kernels())
    assert result.status == "FAILED"
    assert "in finish" in result.log


@pytest.mark.parametrize(("broken", "status"), [(True, "FAILED"), (False, "skipped")])
def test_missing_cpp_kernels_fail_only_where_they_should_have_worked(monkeypatch, broken, status):
    monkeypatch.setattr(doctor_run, "check_native", lambda: Unavailable("something", broken))
    known = make_plan(Settings({}, DEFAULT_CHECKS), Options()).known
    assert [result.status for result in known if "C++" in result.subject] == [status]


@pytest.mark.slow
def test_a_hang_is_stopped_while_another_worker_goes_on():
    tasks = [task(passes, "a"), task(passes, "b"), task(hangs, timeout=2), task(passes, "c")]
    results = list(run_stage(Stage(tasks, workers=2)))
    (failed,) = (result for result in results if result.status == "FAILED")
    assert "no answer in 2 seconds" in failed.detail
    assert {"a", "b", "c"} <= {result.subject for result in results}
    assert len({result.detail for result in results if result.status == "ok"}) >= 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only", "promise,speed"], "--only must be one of promise, start-up"),
        (["--only", "perplexity"], "needs --model"),
        (["--model", "./nowhere"], "not a folder"),
        (["--drafter", "no_such_module:Mine"], "--drafter cannot import"),
    ],
)
def test_a_mistake_is_one_line(run, flags, cause):
    code, out, err = run("doctor", *flags)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_the_promise_is_checked_with_every_program_of_the_defaults():
    variants = promise.variants(Options(), gpu=True)
    assert variants[0] == promise.REFERENCE
    assert [(x.k, x.rows) for x in variants] == [
        (k, n) for k in (0, 2, 4) for n in (1, 2, 4, 8, 16)
    ]
    assert {x.blocks for x in variants} == {1, 2, 4, 8, 16, 32, 64, 128}
    few = promise.variants(Options(max_num_seqs=1, num_speculative_tokens=3), gpu=False)
    assert ({x.k for x in few}, [x.blocks for x in few]) == ({0, 3}, [1, 2, 4, 8])


def test_outputs_are_compared_in_whatever_order_they_come():
    plain = promise.Outputs("m", promise.REFERENCE, ["a", "b"], ["a", "b"], 0, None)
    same = replace(plain, variant=promise.Variant(2, 4, 1))
    other = replace(same, cold=["a", "c"], warm=["a", "c"])
    warm = replace(same, warm=["a", "c"])

    def statuses(*outputs):
        return [result.status for result in promise.compare_outputs(outputs)]

    assert statuses(other, same, plain, warm) == ["FAILED", "ok", "ok", "FAILED"]
    assert statuses(same, other) == ["ok", "FAILED"]  # The reference crashed.


@pytest.mark.parametrize(("free", "workers"), [(76, 14), (12, 2)])
def test_on_a_gpu_the_workers_share_its_free_memory(monkeypatch, free, workers):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr(doctor_run, "machine_unsupported_reason", lambda: None)
    monkeypatch.setattr(doctor_run, "_host_workers", lambda: 16)
    monkeypatch.setattr(doctor_run, "gpu_bytes", lambda fraction, devices: free * 10**9)
    monkeypatch.setattr(doctor_run, "card_bytes", lambda: 85 * 10**9)
    settings = Settings({"model": "m"}, DEFAULT_CHECKS)
    shared, large, checkpoint, timings = make_plan(settings, Options()).stages
    assert [x.workers for x in (shared, large, checkpoint, timings)] == [workers, 1, 1, 1]
    assert ([x.check for x in large.tasks], large.gpu_fraction) == (["twin"] * 4, 0.9)
    assert list(dict.fromkeys(x.check for x in shared.tasks)) == ["promise", "start-up", "twin"]
    needed = sum(doctor_run.built_in_capacity(Options()).parts.values())
    assert needed < shared.gpu_fraction * 85e9 < free * 1e9 / workers
    only = make_plan(replace(settings, checks=frozenset(["time"])), Options()).stages
    assert [len(stage.tasks) for stage in only] == [0, 0, 0, len(timings.tasks)]
