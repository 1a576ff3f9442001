"""Which programs an engine compiles, and when. The real ones are those of the shared rig."""

import sys
import threading
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import pytest

from mtp_jax.engine.compiler import Compiler, Program, Signature
from mtp_jax.engine.runner import Runner
from mtp_jax.ops.kernels import Kernels
from testkit.rig import Rig, compilations, job, outcome


@pytest.fixture
def fresh(rig):
    """An engine that has compiled nothing. It has the rig's arrays, but uses only two slots."""
    new = Rig(rig.folder, dtype="float32")
    new.reset(k="auto", slots=2, blocks=2)
    assert new.runner.state
    new.runner.capacity = replace(new.runner.capacity, slots=2, blocks_per_step=2)
    new.runner.borrows = True
    yield new
    new.llm.close()


def programs_run(fresh, rig, jobs):
    """Generate, check the outputs, and return the programs that the steps ran in."""
    with mock.patch.object(fresh.runner, "_step", wraps=fresh.runner._step) as step:
        results = fresh.llm.generate([one.ids for one in jobs], [one.params for one in jobs])
    assert list(map(outcome, results)) == [outcome(rig.references[repr(one)]) for one in jobs]
    return {call.args[0] for call in step.call_args_list}


def test_a_batch_that_fills_and_drains_compiles_one_prefill_and_one_decode(rig, fresh, monkeypatch):
    """`auto` must count the compilation, which is quick here because the rig has done it."""
    monkeypatch.setattr("mtp_jax.drafters.auto._PATIENCE", 1e9)
    jobs = [job(100, max_tokens=4), job(9, max_tokens=30), job(5, max_tokens=2)]
    rig.begin(jobs)
    with mock.patch.object(Signature, "lower", autospec=True, side_effect=Signature.lower) as lower:
        assert programs_run(fresh, rig, jobs) == {Program(2), Program(2, 2)}
    assert [call.args[1] for call in lower.call_args_list] == [Program(2), Program(2, 2)]
    fresh.engine.k = 2
    with fresh.runner.padded(rows=1, blocks=1):
        assert programs_run(fresh, rig, jobs[2:]) == {Program(1), Program(1, 2)}


def test_a_request_for_one_token_compiles_no_decode(rig, fresh):
    one = job(5, max_tokens=1)
    rig.begin([one])
    assert programs_run(fresh, rig, [one]) == {Program(1)}
    assert list(fresh.runner._compiler._ready) == [Program(1)]


def test_a_larger_program_stands_in_until_its_padding_exceeds_the_allowance():
    compiler = Compiler(allowance=20)
    for program in (Program(8, 2), Program(4, 2), Program(2, 0), Program(2)):
        compiler.mark_ready(program)
    assert [compiler.choose(Program(1, 2)).size for _ in range(3)] == [4, 4, 1]
    assert compiler.choose(Program(2, 2)) == Program(4, 2)
    for own in (Program(16, 2), Program(1, 4), Program(1)):
        assert compiler.choose(own) == own


def test_no_request_waits_for_the_background_thread_even_if_it_fails(rig, fresh, monkeypatch):
    jobs = [job(9, max_tokens=40, prompt_logprobs=1)]
    rig.begin(jobs)
    asked = SimpleQueue()
    verdicts = SimpleQueue()
    lower = Signature.lower

    def held(signature, program):
        if threading.current_thread() is not threading.main_thread():
            asked.put(program)
            if error := verdicts.get(timeout=300):
                raise error
        return lower(signature, program)

    def served_in():
        with compilations() as events:
            programs = programs_run(fresh, rig, jobs)
        assert not events
        return programs

    monkeypatch.setattr(Signature, "lower", held)
    monkeypatch.setattr("mtp_jax.drafters.auto._PATIENCE", 0)
    monkeypatch.setattr(fresh.runner._compiler, "_allowance", 0)
    compiling = fresh.llm.warm_up_in_background()
    try:
        assert asked.get(timeout=300) == Program(1)
        assert served_in() == {Program(2), Program(2, 2)}
        assert list(fresh.engine.chooser._costs) == [2]  # The size that was timed.
        for coming in (Program(1, 2), Program(1, 0)):
            verdicts.put(None)
            assert asked.get(timeout=300) == coming
        assert served_in() == {Program(1), Program(1, 2)}
        verdicts.put(None)
        asked.get(timeout=300)
        assert served_in() == {Program(1), Program(1, 2), Program(1, 0)}
    finally:
        verdicts.put(ValueError("planted"))
    assert str(compiling.exception(timeout=300)) == "planted"
    assert served_in() <= {Program(1), Program(1, 2), Program(1, 0)}


@pytest.mark.parametrize("ending", [None, "cancel", "close", "exit"])
def test_the_background_thread_takes_the_most_missed_first_and_stops_when_told(ending, monkeypatch):
    compiler = Compiler(allowance=0)
    compiler.mark_ready(Program(8))
    compiler.choose(Program(4))
    usual = sys.getswitchinterval()
    started = SimpleQueue()
    go_on = threading.Event()
    lowered = []

    def lower(program):
        lowered.append((program.size, sys.getswitchinterval() < usual))
        started.put(threading.current_thread())
        go_on.wait(60)
        return mock.Mock()

    programs = [Program(size) for size in (1, 2, 4, 8)]
    compiling = compiler.compile_in_background(SimpleNamespace(lower=lower), programs)
    thread = started.get(timeout=60)
    if ending == "cancel":
        compiling.cancel()
    elif ending == "close":
        compiler.close()
    elif ending == "exit":
        monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    go_on.set()
    thread.join(60)
    assert lowered == [(4, True), (1, True), (2, True)][: 1 if ending else 3]
    assert (compiling.done(), compiling.cancelled()) == (True, bool(ending))
    assert sys.getswitchinterval() == pytest.approx(usual)


def test_tracing_overlaps_the_build_and_a_failed_build_is_not_compiled_for(rig, monkeypatch):
    events = []

    def lower(signature, program):
        events.append(signature.setup.kernels)
        return SimpleNamespace(compile=lambda: events.append("compile"))

    monkeypatch.setattr(Signature, "lower", lower)
    monkeypatch.setattr("mtp_jax.engine.runner.cpu_kernels", Kernels)
    build = SimpleNamespace(is_alive=lambda: True, join=lambda: events.append("join"))
    assumed = replace(rig.runner.setup, kernels=Kernels(native=True))
    runner = Runner(assumed, rig.runner.weight_store, rig.runner.capacity, build)
    runner.expect(blocks=1, rows=0, k=0)
    assert events == [Kernels(native=True), "join", Kernels(), "compile"]
