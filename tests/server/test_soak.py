"""Bounded floods on loopback: mixed traffic with cancellations, and bodies made from the schema."""

import asyncio
import json
from collections import Counter

import httpx
import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from testkit import dflash_models
from testkit.rig import job
from testkit.serving import CHAT, COMPLETIONS, HELLO, events, joined, process, until

STYLES = [
    {"temperature": 0},
    {"top_p": 0.9, "stop": ["a", "e", "i"]},
    {"n": 2, "presence_penalty": 1},
    {"prompt_logprobs": 1},
    {"cache_salt": "other", "min_tokens": 2},
    {"guided_json": {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}},
    {"guided_regex": "[a-f]{3}, then more", "bad_words": ["ab"]},
]
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EVERY_SLOT = {"prompt": "a", "n": 8, "max_tokens": 100, "ignore_eos": True, "stream": True}
SEEN = "num_preemptions_total", "prefix_cache_hits_total", "request_success_total:abort"


def body(index):
    if index % 4 == 3:
        asked = {"seed": index, "max_tokens": 2 + index % 13}
        asked |= {"structured_outputs": {"regex": "[a-z ]+"}} if index % 3 else {}
        turns = [{"role": "user", "content": f"{index} " * (index % 40)}]
        return (
            (RESPONSES, asked | {"input": turns})
            if index % 8 == 3
            else (MESSAGES, asked | {"messages": turns})
        )
    usual = {"seed": index, "max_tokens": 2 + index % 13, "return_token_ids": True}
    usual |= STYLES[index % len(STYLES)]
    if index % 3:
        prompt = [*job(200, salt=index % 4).prompt[: index * 7 % 200], index]
        return COMPLETIONS, usual | {"prompt": prompt, "logprobs": 1}
    return CHAT, usual | {"messages": [{"role": "user", "content": f"{index} " * (index % 40)}]}


def answer_in(path, response, stream=False):
    """What must be the same every time, whether or not it was streamed."""
    if path in (CHAT, COMPLETIONS):
        return joined(events(response.text)) if stream else response.json()["choices"]
    if not stream:
        whole = response.json()
        parts = [part for item in whole.get("output", [whole]) for part in item["content"]]
        return "".join(part["text"] for part in parts)
    sent = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]
    assert sent[-1]["type"] in ("message_stop", "response.completed", "response.incomplete")
    deltas = [event["delta"] for event in sent if "delta" in event]
    return "".join(one if path == RESPONSES else one.get("text", "") for one in deltas)


async def flood(url, expected, count, tally):
    rng = np.random.default_rng(sum(tally.values()))
    clients = 24

    async def one(client, index, stream, cancel):
        path, asked = body(index)
        if cancel is not None:
            is_constrained = "guided" in str(asked) or "structured_outputs" in asked
            asked |= {"max_tokens": 100, "ignore_eos": not is_constrained}
        posting = asyncio.ensure_future(client.post(path, json=asked | {"stream": stream}))
        if cancel is not None:
            await asyncio.sleep(cancel)
            posting.cancel()
            await asyncio.wait([posting])
            assert posting.cancelled() or posting.result().status_code == 200
            return "cancelled"
        response = await posting
        assert response.status_code == 200, response.text
        assert answer_in(path, response, stream) == expected[index]
        return "checked"

    async def one_client(serials):
        async with httpx.AsyncClient(
            base_url=url, timeout=300, trust_env=False, verify=False
        ) as client:
            for serial in serials:
                cancel = rng.uniform(0, 0.3) if serial % 10 == 0 else None
                index = int(rng.integers(len(expected)))
                stream = bool(rng.integers(2))
                outcome = await one(client, index, stream, cancel)
                tally[outcome] += 1

    serials = iter(range(count))
    await asyncio.gather(*(one_client(serials) for _ in range(clients)))


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
@pytest.mark.parametrize(
    ("per_round", "bodies", "slots", "pages", "more_flags"),
    [
        pytest.param(
            100, 56, 4, 7, ("--max-num-batched-tokens", 64), marks=pytest.mark.slow, id="500"
        ),
        pytest.param(1000, 200, 8, 16, (), marks=pytest.mark.thorough, id="5000"),
    ],
)
def test_five_rounds_of_requests_with_a_tenth_cancelled(
    checkpoint, tmp_path, per_round, bodies, slots, pages, more_flags, drafter
):
    """The pool is small, so that requests are preempted and the cache is evicted from."""
    flags = "--max-num-seqs", slots, "--max-model-len", 320, "--num-gpu-blocks-override", pages
    flags += "--num-speculative-tokens", 2, *more_flags
    if drafter != "mtp":
        config = dflash_models.write_drafter(
            tmp_path / "drafter", dflash_models.settings(drafter, **dflash_models.MIXED)
        )
        flags += "--speculative-config", json.dumps(config)
    with process(tmp_path / "log", checkpoint("qwen3_next"), *flags) as server:
        expected = [
            answer_in(path, server.post(path, json=asked))
            for path, asked in map(body, range(bodies))
        ]
        server.wait_until_compiled()
        tally = Counter()
        memory = []
        for _ in range(5):
            asyncio.run(flood(server.url, expected, per_round, tally))
            until(lambda: not server.metrics()["num_requests_running"], seconds=5)
            metrics = server.metrics()
            assert (metrics["kv_cache_usage_perc"], metrics["num_requests_waiting"]) == (0, 0)
            memory.append(metrics["process_resident_memory_bytes"])
        with server.stream("POST", COMPLETIONS, json=EVERY_SLOT):
            until(lambda: server.metrics()["num_requests_running"] == slots)
    print([f"{size / 1e6:.1f} MB" for size in memory], {name: metrics[name] for name in SEEN})
    assert tally == {"checked": 5 * per_round * 9 // 10, "cancelled": 5 * per_round // 10}
    assert all(metrics[name] for name in SEEN)
    assert memory[-1] < 1.02 * memory[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize(
    "path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/tokenize", "/detokenize"]
)
def test_no_body_made_from_the_schema_gets_a_500(served, path, mode):
    """Most bodies that fit the schema name another model or ask too much; half are reined in."""
    operation = schemathesis.openapi.from_dict(served.get("/openapi.json").json())[path]
    statuses = Counter()
    chats = {CHAT: {"messages": HELLO}, MESSAGES: {"messages": HELLO}, RESPONSES: {"input": "a"}}
    valid = (chats | {COMPLETIONS: {"prompt": "a"}}).get(path, {})

    @settings(max_examples=60, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(case=operation["POST"].as_strategy(generation_mode=mode), keep=st.integers(0, 5))
    def check(case, keep):
        if isinstance(case.body, dict):
            case.body.pop("model", None)
            if valid and keep:
                case.body = valid | {"max_tokens": 4} | dict(list(case.body.items())[-keep:])
        response = case.call(base_url=served.url, timeout=300)
        statuses[response.status_code] += 1
        assert response.status_code < 500
        assert response.status_code == 200 or json.loads(response.text)["error"]["message"]

    check()
    print(statuses)
    assert statuses[200 if mode == schemathesis.GenerationMode.POSITIVE else 400]
