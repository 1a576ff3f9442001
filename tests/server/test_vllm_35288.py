"""The traffic of vLLM's bug report 35288, with OpenAI's client, on real server processes.

In that report, four or more concurrent requests with two drafts gave garbage. Here each reply must
be that of the same request sent alone with no speculation and no cache.
"""

import asyncio
import inspect
import textwrap

import pytest
from openai import AsyncOpenAI

from testkit.rig import chosen_logprobs, job
from testkit.serving import COMPLETIONS, events, joined, process

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
TASKS = ["Close the file.", "Parse a date.", "Sort the keys.", "Read the reply from the socket."]
STOP = "\n    return"
SOURCE = inspect.getsource(textwrap)


def turn(task):
    return f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n"


SHORT = [(turn(TASKS[seed % 4]), seed) for seed in range(64)]
LONG = [(turn(f"{SOURCE[: 3000 * n]}\n{TASKS[n]}"), n) for n in (1, 2, 3)]
MIXED = [*SHORT[:5], LONG[0], *SHORT[5:8], LONG[2], *SHORT[8:12], LONG[1], *SHORT[12:16]]


def ask(server, requests, concurrency, max_tokens, stop=STOP):
    """The choices, with their ids and log-probabilities; and the cached tokens of each."""

    async def one(client, turns, prompt, seed):
        async with turns:
            return await client.completions.create(
                model="",
                prompt=prompt,
                seed=seed,
                max_tokens=max_tokens,
                stop=[stop],
                logprobs=1,
                extra_body={"skip_special_tokens": False, "return_token_ids": True},
            )

    async def every():
        turns = asyncio.Semaphore(concurrency)
        async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client:
            return await asyncio.gather(*(one(client, turns, *request) for request in requests))

    replies = asyncio.run(every())
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    return [reply.choices[0] for reply in replies], cached


def drafts(k):
    return "--speculative-config", f'{{"method": "mtp", "num_speculative_tokens": {k}}}'


def replies_alone(log, requests, max_tokens):
    """The reply to each request from a server with one slot, no speculation and no cache."""
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--no-enable-prefix-caching"
    with process(log, *drafts(0), *flags) as server:
        choices, _ = ask(server, requests, 1, max_tokens)
        assert server.metrics()["spec_decode_num_drafts_total"] == 0
    assert STOP in {choice.stop_reason for choice in choices}
    assert max_tokens in {len(choice.token_ids) for choice in choices}
    return dict(zip(requests, choices, strict=True))


def check_against(alone, server, k, concurrencies, mixed, max_tokens):
    """Short prompts at each concurrency, then `mixed` with a cold and with a warm cache."""
    for concurrency in concurrencies:
        requests = SHORT[: max(concurrency, 8)]
        choices, _ = ask(server, requests, concurrency, max_tokens)
        assert choices == [alone[one] for one in requests]
    for _ in ("cold", "warm"):
        choices, cached = ask(server, mixed, 8, max_tokens)
        assert choices == [alone[one] for one in mixed]
    assert min(cached[mixed.index(one)] for one in LONG if one in mixed) > 512
    assert server.metrics()[f"spec_decode_num_accepted_tokens_per_pos_total:{k - 1}"] > 100


@pytest.mark.slow
def test_every_reply_of_the_demo_is_that_of_the_request_alone(tmp_path):
    """The report's two drafts, below, at and above its four concurrent requests."""
    mixed = MIXED[:9]
    alone = replies_alone(tmp_path / "plain.log", mixed, max_tokens=256)
    flags = "--max-num-seqs", 4, "--max-num-batched-tokens", 64  # Each size is a compilation.
    with process(tmp_path / "log", *drafts(2), *flags) as server:
        check_against(alone, server, 2, [1, 4, 8], mixed, max_tokens=256)


@pytest.fixture(scope="module")
def long_replies_alone(tmp_path_factory):
    return replies_alone(tmp_path_factory.mktemp("plain") / "log", SHORT + LONG, max_tokens=2000)


@pytest.mark.thorough
@pytest.mark.xdist_group("report")
@pytest.mark.parametrize(
    ("k", "slots", "concurrencies"),
    [(2, 16, [1, 2, 4, 8, 16, 64]), (2, 64, [64]), (3, 4, [4, 16])],
)
def test_the_same_with_up_to_64_requests_of_2000_tokens(
    long_replies_alone, tmp_path, k, slots, concurrencies
):
    with process(tmp_path / "log", *drafts(k), "--max-num-seqs", slots) as server:
        check_against(long_replies_alone, server, k, concurrencies, MIXED, max_tokens=2000)


@pytest.mark.slow
def test_the_same_on_a_tiny_model_and_then_sigterm_drains(rig, tmp_path):
    usual = {"max_tokens": 60, "stop": "e", "ignore_eos": False, "skip_special_tokens": False}
    jobs = [job(200 if seed % 5 == 4 else 9, seed, **usual) for seed in range(64)]
    outs = [rig.reference(one).outputs[0] for one in jobs]
    expected = [(out.text, out.token_ids, chosen_logprobs(out)) for out in outs]
    with process(tmp_path / "log", *rig.flags, *drafts(2)) as server:
        for concurrency in (1, 2, 4, 8, 16, 64):
            requests = [(one.prompt, one.params.seed) for one in jobs[: max(concurrency, 8)]]
            choices, cached = ask(server, requests, concurrency, max_tokens=60, stop="e")
            seen = [(x.text, x.token_ids, x.logprobs.token_logprobs) for x in choices]
            assert (seen, cached[4]) == (expected[: len(seen)], 192 * (concurrency > 1))

        body = {"prompt": "a", "max_tokens": 100, "n": 20, "ignore_eos": True, "stream": True}
        with server.stream("POST", COMPLETIONS, json=body) as stream:
            server.child.terminate()
            choices = joined(events(stream.read().decode()))
        assert [choice["finish_reason"] for choice in choices] == ["length"] * 20
        assert server.child.wait(60) == 0
