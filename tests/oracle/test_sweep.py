"""`mtp-jax sweep`, against servers on loopback: with planted faults, healthy, and broken."""

import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import InputError, __version__
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.cli.main import EXIT_INTERNAL_ERROR
from mtp_jax.llm import engine_of
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.sweep.analysis import falls_short, our_acceptance
from mtp_jax.oracle.sweep.client import read_completion
from mtp_jax.oracle.sweep.conditions import conditions
from mtp_jax.oracle.sweep.metrics import Acceptance, acceptance_between
from mtp_jax.oracle.sweep.sizes import Sizes
from testkit.faulty_server import planted
from testkit.mutation import mutated
from testkit.rig import Rig, job
from testkit.serving import Served, process

SMALL = "--requests", 3, "--max-tokens", 48, "--long-output-tokens", 96, "--max-concurrency", 5


@pytest.fixture
def sweep(run, rig, tmp_path, monkeypatch):
    """From a target and flags to the exit code, the report and what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("prompts.txt").write_text("One.\n\nAnd two?\nThree, then.\n")

    def call(target, *flags, engine=(*rig.flags, "--engine-dtype", "float32")):
        Path("report.json").unlink(missing_ok=True)
        usual = *engine, *SMALL, "--prompts", "prompts.txt"
        code, out, err = run("sweep", target, *usual, "--json", "report.json", *flags)
        report = Path("report.json")
        return code, json.loads(report.read_text()) if report.exists() else None, out + err

    return call


@contextmanager
def faulty(folder, rig, where="thread"):
    """Yield a server's URL, and a function that plants a fault in it by name."""
    switch = folder / "fault"
    switch.write_text("")
    if where == "thread":  # It shares the rig's compiled programs.
        with planted(switch), Served(rig) as server, rig.runner.padded():
            yield server.url, switch.write_text
    else:
        program = "-m", "testkit.faulty_server", switch
        flags = *rig.flags, "--disable-uvicorn-access-log"
        with process(folder / "log", *flags, program=program) as server:
            yield server.url, switch.write_text


def failing(report):
    return [x["name"] for x in report["conditions"] if x["failed"]]


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("thread", marks=pytest.mark.slow),
        pytest.param("process", marks=pytest.mark.thorough),
    ],
)
def test_it_names_the_concurrency_that_triggers_a_fault(rig, sweep, run, tmp_path, where):
    with faulty(tmp_path, rig, where) as (url, plant):
        code, report, _ = sweep(url)
        assert (code, report["verdict"], failing(report)) == (0, "exact", [])
        assert report["untested"][0] == "chat templates"
        assert not Path("mtp-jax-replay.json").exists()

        plant("crowd")
        code, report, shown = sweep(url, "--html", "page.html", "--save", "saved.jsonl")
        assert (code, failing(report)) == (
            1,
            ["concurrency 4", "concurrency 5", "sampled, filtered"],
        )
        assert "smallest failing condition is concurrency 4" in shown
        assert "sent alone showed no corruption" in Path("page.html").read_text()
        assert failing(sweep(url, "--replay", "mtp-jax-replay.json")[1]) == ["concurrency 4"]
        plant("")
        assert sweep(url, "--replay", "mtp-jax-replay.json", "--temperature", 1)[0] == 0
    assert sweep("saved.jsonl")[1] == report | {"url": None, "command": mock.ANY}
    assert run("verify", "saved.jsonl", *rig.flags, "--engine-dtype", "float32")[0] == 1


@pytest.mark.thorough
def test_it_names_a_warm_cache_and_a_long_prefill_as_triggers(rig, sweep, tmp_path):
    with faulty(tmp_path, rig) as (url, plant):
        plant("warm cache")
        assert failing(sweep(url, "--max-concurrency", 1)[1]) == ["turns, warm"]
        plant("long prefill")
        assert failing(sweep(url, "--max-concurrency", 3)[1]) == ["long prefill"]


@pytest.mark.parametrize(
    "only",
    [
        pytest.param("concurrency 1", marks=pytest.mark.slow),
        pytest.param("*", marks=pytest.mark.thorough),
    ],
)
def test_a_miswired_head_of_the_demo_shows_as_an_acceptance_gap(sweep, tmp_path, only):
    flags = "--max-concurrency", 1, "--max-tokens", 128, "--only", only
    demo = Rig(demo_folder(), dtype="float32", max_num_seqs=4, max_num_batched_tokens=128)
    # These are the server's sizes, so that the oracle shares its compiled prefill.
    engine = *demo.flags, "--max-num-seqs", 4, "--max-num-batched-tokens", 128
    with faulty(tmp_path, demo) as (url, plant):
        code, healthy, _ = sweep(url, *flags, engine=engine)
        assert (code, failing(healthy)) == (0, [])
        plant("head")
        code, report, shown = sweep(url, *flags, engine=engine)
    print(healthy["conditions"][0], shown)
    assert (code, report["verdict"]) == (1, "faulty")
    assert (report["conditions"][0]["acceptance_gap"], "acceptance gap" in shown) == (True, True)


@pytest.mark.slow
def test_our_heads_drafts_on_a_given_text_are_those_of_a_real_decode(rig):
    rig.reset(k=2, blocks=8)
    jobs = [job(n, max_tokens=m, temperature=0, trace=True) for n, m in [(60, 12), (3, 7)]]
    with rig.runner.padded():
        results = rig.llm.generate([x.ids for x in jobs], [x.params for x in jobs])
    texts = []
    for one, result in zip(jobs, results, strict=True):
        out = result.outputs[0]
        for step in out.steps:
            for count in range(3):  # The text goes on with so many of the drafts, and then departs.
                ending = [(x + (at >= count)) % 256 for at, x in enumerate(step.drafts)]
                ending[:count] = step.drafts[:count]
                tokens = out.token_ids[: step.position] + ending + [1, 2]
                texts.append((Output(0, one.prompt, tokens, one.params), step.position - 1, count))
    outputs, positions, counts = zip(*texts, strict=True)
    with engine_of(rig.llm).scoring() as scorer:
        matches = list(matching_drafts(scorer, outputs, 2))
        first = our_acceptance(scorer, [outputs[2]], 2)
    assert tuple(row[at] for row, at in zip(matches, positions, strict=True)) == counts
    assert first == Acceptance(2.0, [1.0, 1.0], 1)


def test_acceptance_is_read_from_vllms_and_llama_cpps_counters_and_sglangs_gauge():
    def scrape(steps, first, second):
        name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
        return "".join(
            f'vllm:spec_decode_num_drafts_total{{engine="{engine}"}} {steps}\n'
            f'{name}{{engine="{engine}",position="0"}} {first}\n'
            f'{name}{{engine="{engine}",position="1"}} {second}\n'
            for engine in (0, 1)
        )

    theirs = acceptance_between(scrape(10, 9, 8), scrape(110, 84, 33))
    assert theirs == Acceptance(1.0, [0.75, 0.25], 200)
    assert not falls_short(theirs, Acceptance(1.1, [0.8, 0.3], 200))
    assert falls_short(theirs, Acceptance(1.4, [0.8, 0.6], 200))
    assert not falls_short(theirs, Acceptance(1.4, [0.8, 0.6], 5))
    drafted = "vllm:spec_decode_num_draft_tokens_total"
    for tokens, shares in (400, [0.75, 0.25]), (300, [0.75]):  # With k = 2, and with a varying k.
        after = scrape(110, 84, 33) + f"{drafted} {tokens}\n"
        assert acceptance_between(scrape(10, 9, 8), after).by_position == shares
    gauge = acceptance_between("", 'sglang:spec_accept_length{tp_rank="0"} 1.25\n')
    assert (gauge, falls_short(gauge, Acceptance(1.4, [0.8, 0.6], 200))) == (Acceptance(0.25), True)
    scrapes = (scrape(10, 9, 8), scrape(110, 84, 33))
    assert acceptance_between(*(x.replace("vllm:", "llamacpp:") for x in scrapes)) == theirs
    assert acceptance_between("<html>", "<html> {") is None


@pytest.mark.parametrize("limit", [64, 320, 4096, 262144])
def test_the_conditions_cover_every_level_and_stay_within_the_limit(limit):
    plan = {x.name: x for x in conditions([[1] * 20, [2] * 3], Sizes(), limit)}
    levels = [x.concurrency for name, x in plan.items() if name.startswith("concurrency")]
    assert levels == [1, 2, 3, 4, 5, 6, 7, 8, 16, 32]
    for x in plan.values():
        for probe in x.probes:
            assert probe.padding + x.turns * (len(probe.prompt) + probe.max_tokens) <= limit
    longest = max(len(plan["long prefill"].prompt(x)) for x in plan["long prefill"].probes)
    assert longest == min(65536, limit - 32)
    assert [len(plan["prompt lengths"].prompt(x)) for x in plan["prompt lengths"].probes][:10] == [
        *range(1, 11)
    ]


@contextmanager
def mock_server(answer, models=None):
    """`answer` gives the nth completion's status and body; or None, to drop the connection."""
    asked = []
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = json.dumps(models or {"data": [{"id": "m", "max_model_len": 320}]})
            routes = {"/metrics": "up 1\n", "/version": '{"version": "7.7"}'}
            self.reply(200, routes.get(self.path, listing))

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if reply := answer(len(asked), over):
                self.reply(*reply)

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://user:secret@127.0.0.1:{server.server_port}/v1/", asked
        finally:
            over.set()
            server.shutdown()


def completion(**choice):
    return 200, json.dumps({"choices": [{"token_ids": [], "finish_reason": "stop"} | choice]})


@pytest.mark.parametrize(
    ("answer", "finding", "goes_on"),
    [
        (lambda *_: (500, "\x1b[2Jboom"), "HTTP 500: \\x1b[2Jboom", True),
        (lambda *_: (200, "<html>"), "the reply", True),
        (lambda *_: (200, '{"choices": 3}'), "choices must be a list", True),
        (lambda *_: (200, '{"choices": []}'), "one completion, not 0", True),
        (lambda *_: completion(token_ids=[10**6]), "a token id", True),
        (lambda *_: completion(finish_reason="abort"), "'abort'", True),
        (lambda count, _: completion() if count < 3 else None, "the server was down", False),
        (lambda _, over: over.wait(20) and None, "no answer in 0.5 s", False),
    ],
)
def test_a_broken_server_is_a_finding(sweep, answer, finding, goes_on):
    with mock_server(answer) as (url, _):
        code, report, shown = sweep(url, "--timeout", 0.5, "--max-concurrency", 1, "--html", "page")
    assert (code, report["verdict"], report["smallest_failing"]) == (1, "faulty", "concurrency 1")
    assert (finding in shown, len(report["conditions"]) > 1) == (True, goes_on)
    assert "secret" not in shown + json.dumps(report) + Path("page").read_text()


def test_the_request_that_kills_a_server_is_named_and_can_be_skipped(sweep):
    def answer(*_):
        return None if any(len(one["prompt"]) == 3 for one in asked) else completion()

    with mock_server(answer) as (url, asked):
        code, report, shown = sweep(url, "--max-concurrency", 1)
        assert (code, report["smallest_failing"]) == (1, "prompt lengths")
        assert "broke during 'prompt lengths #2' with a prompt of 3 tokens. " in shown
        assert "--skip 'prompt lengths'" in shown
        assert {"streaming", "long outputs"} < set(report["untested"])
        asked.clear()
        _, report, _ = sweep(url, "--max-concurrency", 1, "--skip", "prompt lengths")
    assert (failing(report), "prompt lengths" in report["untested"]) == ([], True)
    assert "streaming" not in report["untested"]


def test_sampled_requests_have_seeds_that_a_second_sweep_repeats(sweep):
    def sent(*flags):
        with mock_server(lambda *_: completion()) as (url, asked):
            summary = sweep(url, "--max-concurrency", 1, *flags)[1]["summary"]
        return [(x["temperature"], x["top_k"], x.get("seed")) for x in asked], summary

    requests, summary = sent()
    sampled = [x for x in requests if x[0]]
    assert {x[:2] for x in requests} == {(0, -1), (1, -1), (0.7, 20)}
    assert len({seed for *_, seed in sampled} - {None}) == len(sampled) == 8
    assert "sampling" not in summary
    assert sent("--only", "sampled*")[0] == sampled
    requests, summary = sent("--temperature", 0)
    assert (set(requests), "did not test sampling" in summary) == ({(0, -1, None)}, True)
    assert {x[:2] for x in sent("--temperature", 2, "--top-k", 5)[0]} == {(2, 5)}


def test_a_quick_sweep_has_each_kind_of_condition_once_and_obeys_the_sizes_given(run, rig):
    with mock_server(lambda *_: completion()) as (url, asked):
        _, out, err = run("sweep", url, *rig.flags, "--quick", "--long-output-tokens", 77)
    assert re.findall(r"Condition \d+ of 10: (.*)", out + err) == [
        *("concurrency 1", "sampled", "turns, cold", "turns, warm", "prompt lengths", "streaming"),
        *("long outputs", "long prefill", "concurrency 4", "sampled, filtered"),
    ]
    assert sorted({one["max_tokens"] for one in asked})[-2:] == [64, 77]


@pytest.mark.parametrize(
    ("counts", "per_step", "caveat"),
    [
        ({}, None, "The server reported no drafts"),
        ({"draft_n": 20, "draft_n_accepted": 0}, 0, "The server accepted no draft"),
        ({"draft_n": 8, "draft_n_accepted": 6}, 1.5, None),
        ({"draft_n": 2, "draft_n_accepted": 2}, 1, None),  # Most steps had no draft.
    ],
)
def test_llama_cpps_replies_show_whether_drafts_were_accepted(sweep, counts, per_step, caveat):
    reply = json.loads(completion()[1]) | {"timings": {"predicted_n": 11} | counts}
    with mock_server(lambda *_: (200, json.dumps(reply))) as (url, _):
        _, report, _ = sweep(url, "--only", "concurrency 1")
    assert (report["conditions"][0]["acceptance"] or {}).get("per_step") == per_step
    assert caveat in report["summary"] if caveat else "draft" not in report["summary"]


@pytest.mark.parametrize("key", [["--api-key", "secret"], ["--api-key=secret"]])
@pytest.mark.parametrize(
    ("reply", "version"),
    [((500, ""), "7.7"), ((200, '{"system_fingerprint": "<b>8", ' + completion()[1][1:]), "<b>8")],
)
def test_a_report_has_the_versions_and_the_command_but_no_secret(sweep, key, reply, version):
    with mock_server(lambda *_: reply) as (url, _):
        _, report, shown = sweep(url, "--only", "concurrency 1", "--html", "page", *key)
    assert (report["version"], report["engine_versions"]) == (__version__, [version])
    assert re.match(r"mtp-jax sweep http://127.* --only 'concurrency 1' .*KEY$", report["command"])
    page = Path("page").read_text()
    assert "secret" not in shown + json.dumps(report) + page
    for text in shown, page.replace("<b>8", "").replace("&lt;b&gt;", "<b>"):
        assert f"mtp-jax {__version__} checked {version}. The command was: mtp-jax sweep" in text


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize(
    "where",
    [
        "utils.endpoint._with_model",
        "oracle.inputs.replies._choice_row",
        "oracle.sweep.metrics.abs",
        "oracle.inputs.outputs._read_logprobs",
    ],
)
def test_a_bug_of_ours_is_not_blamed_on_the_server(sweep, where, error):
    with (
        mock_server(lambda *_: completion()) as (url, _),
        mock.patch(f"mtp_jax.{where}", side_effect=error("planted")),
    ):
        code, report, shown = sweep(url, "--max-concurrency", 1)
    assert (code, report) == (EXIT_INTERNAL_ERROR, None)
    assert ("Traceback" in shown, f"{error.__name__}: planted" in shown) == (True, True)


def test_a_sweep_leaves_sglang_its_margin_and_records_the_engine(sweep):
    models = {"data": [{"id": "m", "max_model_len": 320, "owned_by": "sglang"}]}
    with mock_server(lambda *_: completion(matched_stop=None), models) as (url, asked):
        _, report, _ = sweep(url, "--max-concurrency", 1)
    assert max(len(one["prompt"]) + one["max_tokens"] for one in asked) == 250
    assert [one["engine"] for one in report["engines"]] == ["sglang"]


REPLY = {
    "id": "a",
    "choices": [
        {
            "index": 0,
            "text": "ab",
            "token_ids": [3, 4],
            "logprobs": {"token_logprobs": [-1, -2], "content": [{"id": 3, "logprob": -1}]},
            "finish_reason": "stop",
        }
    ],
    "usage": {"completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}},
}


@settings(max_examples=300)
@given(replies=mutated([REPLY]), streamed=st.booleans())
def test_a_damaged_reply_is_read_or_recorded_as_the_servers_fault(replies, streamed):
    prefix = "data: " if streamed else ""
    text = "".join(f"{prefix}{json.dumps(reply)}\n\n" for reply in replies)
    with suppress(InputError):
        row = read_completion(httpx.Response(200, text=text), streamed=streamed)
        assert all(isinstance(token, int) for token in row.get("token_ids", ()))


@settings(max_examples=300)
@given(pieces=st.lists(st.sampled_from([*'a{}"=, \n\\1', "# TYPE ", "# HELP ", "NaN", "9" * 400])))
def test_any_text_may_be_served_as_metrics(pieces):
    text = "".join(pieces)
    acceptance_between(text, text)
    acceptance_between(text, f"sglang:spec_accept_length {text}")


def test_collecting_needs_no_weights_and_sends_no_more_than_it_says(sweep, run, rig, tmp_path):
    for file in rig.folder.iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    flags = "--model", tmp_path, "--prompts", "prompts.txt", *SMALL
    with mock_server(lambda *_: completion()) as (url, asked):
        code, _, err = run("sweep", url, *flags, "--no-score", "--save", "saved")
    assert (code, f"at most {len(asked)} requests" in err) == (0, True)
    assert len({x["cache_salt"] for x in asked}) == len(asked) - 5  # Six warm ones share theirs.
    assert sweep("saved")[0] == 3

    with mock_server(lambda *_: completion()) as (url, _):
        code, _, err = run("sweep", url, *flags)
    kept = Path(re.search("`mtp-jax sweep (.+)`", err)[1])
    assert (code, "no .safetensors" in err, sweep(kept)[0]) == (2, True, 3)


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([1], "must be a JSON object"),
        ({"data": [3]}, "each item of data"),
        ({"data": [{}]}, "id must be text"),
        ({"data": [{"id": "m", "meta": 3}]}, "meta must be"),
        ({"data": [{"id": "m", "max_model_len": "long"}]}, "context length"),
    ],
)
def test_a_malformed_list_of_models_is_one_line(sweep, models, cause):
    with mock_server(None, models) as (url, _):
        code, _, shown = sweep(url)
    assert (code, cause in shown, shown.count("\n")) == (2, True, 1), shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--only", "stream"], "there are 'concurrency 1', "), (["--skip", "*"], "leaves no")],
)
def test_a_choice_of_no_condition_is_refused(sweep, flags, cause):
    with mock_server(None) as (url, _):
        code, _, shown = sweep(url, *flags)
    assert (code, cause in shown) == (2, True), shown


def test_a_mistake_is_one_line(sweep):
    Path("later").write_text('{"version": 2}')
    Path("damaged").write_text('{"version": 1, "condition": {"name": "x", "probes": 3}}')
    one = {"name": "x", "probes": [{"prompt": [1], "max_tokens": 1}]}
    Path("hot").write_text(json.dumps({"version": 1, "condition": one, "sampling": {"top_p": 2}}))
    trial = {"version": 1, "condition": one, "sampling": {}, "rows": [], "recheck": {}}
    Path("odd").write_text(json.dumps(trial | {"acceptance": {"per_step": 1, "steps": -1}}))
    Path("nested.jsonl").write_text('{"body": 3}')
    with socket.create_server(("127.0.0.1", 0), backlog=1) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for arguments, cause in [
            ([url, "--timeout", 0.2], "cannot be used"),
            (["localhost:8000"], "not a URL"),
            ([url, "--no-score"], "needs --save"),
            ([url, "--save", "prompts.txt"], "written over"),
            ([url, "--top-p", 2], "top_p"),
            (["later", "--quick"], "need a server's URL"),
            ([url, "--replay", "damaged"], "condition.probes"),
            ([url, "--replay", "hot"], "top_p must be"),
            ([url, "--prompts", "nested.jsonl"], "body must be a JSON object"),
            ([url, "--api-key", "cl\u00e9"], "cannot be used"),
            (["later"], "later release"),
            (["odd"], "acceptance.steps"),
        ]:
            code, _, shown = sweep(*arguments)
            assert (code, cause in shown, shown.count("\n")) == (2, True, 1), shown
