"""Checks that prefill gives an answer the bits that decode gave it, wherever the two meet.

They meet when an answer is scored, when a preempted request is computed again, and when the next
turn of a chat finds the answer in the prefix cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from mtp_jax.engine.outputs import CompletionOutput, RequestOutput
from mtp_jax.limits import BLOCK
from mtp_jax.llm import LLM, engine_of
from mtp_jax.sampling.params import SamplingParams

_MIN_PREEMPTED = 5  # This includes one request for each way of sampling.
_NEXT_TURNS = 3
_QUESTION = [7, 8, 9]
_NEXT_ANSWER_TOKENS = 4


def compare(
    llm: LLM,
    results: Sequence[RequestOutput],
    params: Sequence[SamplingParams],
    batches: Sequence[slice],
) -> dict[str, list[bool]]:
    """Return, for each way to read `results` again, whether each request kept its bits.

    No more requests run at once than one of `batches` holds. A way that the engine's options rule
    out is not in the result.
    """
    rescored = []
    preempted: list[bool] = []
    for batch in batches:
        # Processed log-probabilities are not the raw ones that scoring gives.
        if engine_of(llm).options.logprobs_mode == "raw_logprobs":
            rescored += _rescored(llm, results[batch], params[batch])
        if len(preempted) < _MIN_PREEMPTED:
            preempted += _preempted(llm, results[batch], params[batch])
    ways = {
        "when rescored": rescored,
        "when preempted": preempted,
        "in a next turn that finds the answer cached": _next_turns(llm, results, params),
    }
    return {way: alike for way, alike in ways.items() if alike}


def _rescored(
    llm: LLM, results: Sequence[RequestOutput], params: Sequence[SamplingParams]
) -> list[bool]:
    prompts = [{"prompt_token_ids": _transcript(result)} for result in results]
    scoring = [SamplingParams(max_tokens=1, prompt_logprobs=own.logprobs) for own in params]
    alike = []
    for result, scored in zip(results, llm.generate(prompts, scoring, use_tqdm=False), strict=True):
        of_answer = (scored.prompt_logprobs or [])[len(result.prompt_token_ids) :]
        alike.append(of_answer == result.outputs[0].logprobs)
    return alike


def _preempted(
    llm: LLM, results: Sequence[RequestOutput], params: Sequence[SamplingParams]
) -> list[bool]:
    """Run the requests again, and preempt each halfway through its answer."""
    engine = engine_of(llm)
    requests = [
        engine.new_request(str(index), {"prompt_token_ids": result.prompt_token_ids}, own)
        for index, (result, own) in enumerate(zip(results, params, strict=True))
    ]
    spared = set(requests)
    with engine.exclusive(), engine.overriding(run_ahead=False):
        for request in requests:
            engine.add(request)
        while engine.has_unfinished_requests():
            for request in engine.step():
                (seq,) = request.sequences
                is_halfway = len(seq.token_ids) >= request.max_tokens // 2
                if request in spared and request.unfinished and is_halfway:
                    spared.remove(request)
                    engine.preempt(seq)
    return [
        _same(request.output().outputs[0], result.outputs[0])
        for request, result in zip(requests, results, strict=True)
        if request not in spared
    ]


def _next_turns(
    llm: LLM, results: Sequence[RequestOutput], params: Sequence[SamplingParams]
) -> list[bool]:
    """Continue some chats straight after their first turn, and again with an empty cache.

    Only a turn that resumes from a block that decode completed counts.
    """
    alike: list[bool] = []
    for result, own in zip(results, params, strict=True):
        # The prompt is a new one, so that no earlier prefill has left the right state in memory.
        prompt = result.prompt_token_ids[::-1]
        length = len(_transcript(result))
        # The model does not read the answer's last token.
        completes_a_block = len(prompt) // BLOCK < (length - 1) // BLOCK
        fits = length + len(_QUESTION) < llm.max_model_len
        if not (completes_a_block and fits) or len(alike) == _NEXT_TURNS:
            continue
        (first_turn,) = llm.generate({"prompt_token_ids": prompt}, own, use_tqdm=False)
        next_turn = {"prompt_token_ids": _transcript(first_turn) + _QUESTION}
        brief = replace(own, max_tokens=_NEXT_ANSWER_TOKENS)
        (warm,) = llm.generate(next_turn, brief, use_tqdm=False)
        llm.reset_prefix_cache()
        (cold,) = llm.generate(next_turn, brief, use_tqdm=False)
        if warm.num_cached_tokens > len(prompt):
            alike.append(_same(cold.outputs[0], warm.outputs[0]))
    return alike


def _transcript(result: RequestOutput) -> list[int]:
    return result.prompt_token_ids + result.outputs[0].token_ids


def _same(one: CompletionOutput, other: CompletionOutput) -> bool:
    return (one.token_ids, one.logprobs) == (other.token_ids, other.logprobs)
