"""Generating each prompt's answer at each k, with a trace and a clock."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtp_jax import LLM, CompletionOutput, SamplingParams
from mtp_jax.batch.asking import Asker
from mtp_jax.batch.job import Job, rows
from mtp_jax.errors import InputError, located
from mtp_jax.records.layout import Layout
from mtp_jax.tools.acceptance.rejection import chances
from mtp_jax.tools.acceptance.tally import Tally, expected, traced
from mtp_jax.utils.progress import progress_bar


@dataclass(frozen=True)
class Question:
    category: str | None
    prompt: Any
    params: SamplingParams


@dataclass(frozen=True)
class Trial:
    """Prompts of one category that were decoded together."""

    category: str | None
    temperature: float
    k: int
    tallies: dict[str, list[Tally]]  # By rule, for each prompt.
    seconds: float
    plain_seconds: float


def read_questions(llm: LLM, layout: Layout, job: Job, total: int, most: int) -> list[Question]:
    """At most so many, spread evenly over the file's `total` rows; of several turns, the first."""
    asker = Asker(llm, job)
    questions = []
    wanted = {at * total // min(most, total) for at in range(min(most, total))}
    for row in (row for at, row in enumerate(rows(layout, job)) if at in wanted):
        with located(f"{layout.source}, line {row.line}"):
            if row.fault:
                raise InputError(row.fault)
            if isinstance(body := row.columns.get("body"), dict):  # Of an OpenAI batch.
                row = replace(row, columns=body)
            params = SamplingParams(**asker.parameters(row))
            params = replace(params, n=1, trace=True, logprobs=None, prompt_logprobs=None)
            prompt = asker.first_prompt(row)[0]
            category = row.columns.get("category")
            llm._request("", prompt, params)  # A bad row is refused before any is timed.
        questions.append(
            Question(None if category in (None, "") else str(category), prompt, params)
        )
    return questions


def measure(
    llm: LLM,
    questions: Sequence[Question],
    ks: Sequence[int],
    temperatures: Sequence[float],
    *,
    other_rules: bool,
) -> list[Trial]:
    """Each k takes its turn on each group, so a drift in the machine's speed meets all alike."""
    runner = llm._engine.runner
    trials = []
    with progress_bar("Measuring", len(questions) * len(temperatures)) as advance:
        for k in (0, *ks):
            runner.warm_up_decoding(k, most=len(questions))
        for temperature in temperatures:
            for group in _groups(questions, runner.capacity.slots):
                group = [
                    replace(x, params=replace(x.params, temperature=temperature)) for x in group
                ]
                trials += _trials(llm, group, ks, other_rules)
                advance(len(group))
    return trials


def _groups(questions: Sequence[Question], size: int) -> Iterator[list[Question]]:
    by_category = defaultdict(list)
    for question in questions:
        by_category[question.category].append(question)
    for same in by_category.values():
        yield from (same[at : at + size] for at in range(0, len(same), size))


def _trials(llm: LLM, group: list[Question], ks: Sequence[int], other_rules: bool) -> list[Trial]:
    plain, plain_seconds = _timed(llm, group, 0)
    trials = []
    pairs = zip(group, plain, strict=True) if other_rules else ()
    others = [chances(llm, x.prompt, x.params, answer, max(ks)) for x, answer in pairs]
    for k in ks:
        answers, seconds = _timed(llm, group, k)
        if [x.token_ids for x in answers] != [x.token_ids for x in plain]:
            warnings.warn("the text changed with k; `mtp-jax doctor` says why", stacklevel=2)
        tallies = {"coupled": [traced(x.steps or (), len(x.token_ids), k) for x in answers]}
        for rule in others[0] if others else ():
            tallies[rule] = [expected(one[rule][:, :k]) for one in others]
        about = group[0].category, group[0].params.temperature, k
        trials.append(Trial(*about, tallies, seconds, plain_seconds))
    return trials


def _timed(llm: LLM, group: list[Question], k: int) -> tuple[list[CompletionOutput], float]:
    """The answers, and the seconds of the steps that decoded."""
    engine = llm._engine
    seconds = 0.0
    requests = [llm._request(str(at), x.prompt, x.params) for at, x in enumerate(group)]
    with llm._alone():
        engine.k = k
        engine.runs_ahead = False  # Or a step's time would fall to the one before.
        for request in requests:
            engine.add(request)
        while engine.requests:
            begun = {request.id for request in requests if request.samples[0].token_ids}
            start = time.perf_counter()
            advanced = engine.step()
            if any(request.id in begun for request in advanced):
                seconds += time.perf_counter() - start
    answers = [request.output().outputs[0] for request in requests]
    if error := next((x.error for x in answers if x.error), None):
        raise InputError(error)
    return answers, seconds
