"""No grammar ends the process, or takes long to be compiled or refused."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtp_jax import InputError, SamplingParams
from mtp_jax.constraints import trial, vocabulary
from mtp_jax.constraints.rules import Rules
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.llm import engine_of
from testkit import grammar_fuzz
from testkit.serving import CHAT, HELLO


@pytest.mark.slow
def test_a_seeded_fuzz_kills_no_process_and_settles_each_grammar_within_two_seconds():
    command = [sys.executable, "-m", grammar_fuzz.__name__, "1", "100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    lines = list(map(json.loads, done.stdout.splitlines()))
    reported, others = lines[:-100], lines[-100:]
    assert [line["name"] for line in reported if line["refusal"]] == list(grammar_fuzz.REPORTED)
    assert 20 < sum(not line["refusal"] for line in others) < 90
    # This is processor time, which the trial's own limit bounds. A busy machine adds nothing to it.
    assert [line for line in lines if line["own_seconds"] + trial.MAX_SECONDS > 2] == []


@pytest.fixture
def compile_form(rig):
    tokens = Vocabulary(engine_of(rig.llm).frontend)
    return lambda **form: Rules.of(SamplingParams(structured_outputs=form), [1], tokens).matcher


def test_large_and_deep_grammars_of_the_usual_kinds_are_compiled(compile_form):
    text = {"type": "string", "description": "Some words. " * 10}
    fields = {"properties": {f"field_{at}": text for at in range(8)}}
    tools = [{"name": f"tool_{at}", "parameters": fields, "strict": True} for at in range(128)]
    assert compile_form(tools=tools)
    assert compile_form(choice=[f"label number {at}" for at in range(10_000)])
    assert compile_form(
        json=grammar_fuzz.linked(100, grammar_fuzz.holding, {}) | grammar_fuzz.ref(0)
    )


def test_a_helper_that_has_died_is_replaced(compile_form):
    compile_form(regex="a+")
    for helper in trial._idle:
        helper.kill()
        helper.wait()
    assert compile_form(regex="b+")
    with pytest.raises(InputError, match="too long a chain"):
        compile_form(**grammar_fuzz.REPORTED["chained rules"])


def test_the_cache_of_grammars_is_bounded_by_their_memory(compile_form, monkeypatch):
    monkeypatch.setattr(
        vocabulary, "tried", lambda *x: trial.tried(*x)._replace(peak_bytes=1 << 29)
    )
    first = compile_form(regex="a")
    compile_form(regex="b")
    assert compile_form(regex="a") is first
    compile_form(regex="c")
    compile_form(regex="d")
    assert compile_form(regex="a") is not first


def test_eight_endless_grammars_get_a_400_and_the_server_goes_on(served):
    body = {"messages": HELLO, "max_tokens": 2}
    hostile = body | {"structured_outputs": grammar_fuzz.REPORTED["optional letters"]}
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(served.post, CHAT, json=hostile) for _ in range(8)]
        assert served.ask(CHAT, **body)["choices"]
        for reply in replies:
            assert "too complex" in reply.result().json()["error"]["message"]
