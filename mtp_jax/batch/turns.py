"""Generates a row's turns: one request for the first, and one per sample for each later turn."""

from collections.abc import Generator
from dataclasses import replace

from mtp_jax.batch.tasks import Prompts
from mtp_jax.engine.outputs import RequestOutput
from mtp_jax.engine.request import sample_seed
from mtp_jax.records.requests import RequestBuilder, message
from mtp_jax.records.rows import Row
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.reply import ReplyParser

Turns = list[RequestOutput]
"""One sample's answer in each turn. Each item has exactly one output."""


def generate_turns(
    builder: RequestBuilder, row: Row, params: SamplingParams
) -> Generator[Prompts, list[RequestOutput], list[Turns]]:
    """The part of a `Task` that generates. Each of the `n` samples continues its own chat."""
    prompt, questions = builder.first_prompt(row)
    (first,) = yield [(prompt, params)]
    samples = [[replace(first, outputs=[output])] for output in first.outputs]
    for turn in range(1, len(questions)):
        prompts: Prompts = []
        for answers in samples:
            # Samples count up from 0, so turns count down, and never share a seed with a sample.
            seed = sample_seed(answers[0].outputs[0].seed, 2**64 - turn)
            prompt = builder.chat_prompt(row, _conversation(questions, answers))
            prompts.append((prompt, replace(params, n=1, seed=seed)))
        results = yield prompts
        for answers, result in zip(samples, results, strict=True):
            answers.append(result)
    return samples


def _conversation(questions: list[str], answers: Turns) -> list[dict[str, str]]:
    """Return the chat so far and its next question. As in any chat, reasoning is not sent back."""
    messages = []
    for question, answer in zip(questions, answers, strict=False):
        reply = ReplyParser(answer.prompt).feed(answer.outputs[0].text, last=True)
        messages.append(message("user", question))
        messages.append(message("assistant", reply.content))
    messages.append(message("user", questions[len(answers)]))
    return messages
