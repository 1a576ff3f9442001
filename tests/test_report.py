"""The traffic of vLLM's bug report 35288, with OpenAI's client, on real server processes.

There, four or more concurrent requests with two drafts ran on as garbage. Here each reply must be
that of the same request sent alone with no speculation and no cache.
"""

import asyncio
import inspect
import textwrap

import pytest
from openai import AsyncOpenAI
from rig import chosen_logprobs, job
from serving import COMPLETIONS, events, joined, process

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
TASKS = ["Close the file.", "Parse a date.", "Sort the keys.", "Read the reply from the socket."]
STOP = "\n    return"
SOURCE = inspect.getsource(textwrap)


def turn(task):
    return f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n"


SHORT = [(turn(TASKS[seed % 4]), seed) for seed in range(64)]
LONG = [(turn(f"{SOURCE[: 3000 * n]}\n{TASKS[n]}"), n) for n in (1, 2, 3)]
MIXED = [*SHORT[:5], LONG[0], *SHORT[5:8], LONG[2], *SHORT[8:12], LONG[1], *SHORT[12:16]]


def ask(server, requests, concurrency, max_tokens=2000, stop=STOP):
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


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--no-enable-prefix-caching"
    with process(tmp_path_factory.mktemp("plain") / "log", *drafts(0), *flags) as server:
        choices, _ = ask(server, SHORT + LONG, 1)
        assert server.metrics()["spec_decode_num_drafts_total"] == 0
    assert STOP in {choice.stop_reason for choice in choices}
    assert 2000 in {len(choice.token_ids) for choice in choices}
    return dict(zip(SHORT + LONG, choices, strict=True))


@pytest.mark.thorough
@pytest.mark.xdist_group("report")
@pytest.mark.parametrize(
    ("k", "slots", "crowds"), [(2, 16, [1, 2, 4, 8, 16, 64]), (2, 64, [64]), (3, 4, [4, 16])]
)
def test_every_reply_of_the_demo_is_that_of_the_request_alone(alone, tmp_path, k, slots, crowds):
    with process(tmp_path / "log", *drafts(k), "--max-num-seqs", slots) as server:
        for crowd in crowds:
            requests = SHORT[: max(crowd, 8)]
            assert ask(server, requests, crowd)[0] == [alone[one] for one in requests]
        for _ in ("cold", "warm"):
            choices, cached = ask(server, MIXED, 8)
            assert choices == [alone[one] for one in MIXED]
        assert min(cached[MIXED.index(one)] for one in LONG) > 512
        assert server.metrics()[f"spec_decode_num_accepted_tokens_per_pos_total:{k - 1}"] > 100


@pytest.mark.thorough
def test_the_same_in_small_and_then_sigterm_drains(rig, tmp_path):
    usual = {"max_tokens": 60, "stop": "e", "ignore_eos": False, "skip_special_tokens": False}
    jobs = [job(200 if seed % 5 == 4 else 9, seed, **usual) for seed in range(64)]
    outs = [rig.reference(one).outputs[0] for one in jobs]
    expected = [(out.text, out.token_ids, chosen_logprobs(out)) for out in outs]
    with process(tmp_path / "log", *rig.flags, *drafts(2)) as server:
        for crowd in (1, 2, 4, 8, 16, 64):
            requests = [(one.prompt, one.params.seed) for one in jobs[: max(crowd, 8)]]
            choices, cached = ask(server, requests, crowd, max_tokens=60, stop="e")
            seen = [(x.text, x.token_ids, x.logprobs.token_logprobs) for x in choices]
            assert (seen, cached[4]) == (expected[: len(seen)], 192 * (crowd > 1))

        body = {"prompt": "a", "max_tokens": 100, "n": 20, "ignore_eos": True, "stream": True}
        with server.stream("POST", COMPLETIONS, json=body) as stream:
            server.child.terminate()
            choices = joined(events(stream.read().decode()))
        assert [choice["finish_reason"] for choice in choices] == ["length"] * 20
        assert server.child.wait(60) == 0
