"""Runs rows through an engine, keeping it full, and gives their answers in the rows' order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any

from mtp_jax import LLM, RequestOutput, SamplingParams, Stats
from mtp_jax.engine.kernel_selection import describe_kernels
from mtp_jax.engine.request import Request

_MOST_HELD = 256 << 20  # Bytes of answers that wait for an earlier, longer one.
_MOST_STARTED = 4096  # Between two steps, so that a run of bad rows is written as it goes.


@dataclass
class Work:
    """The lines that answer some rows, and counts of what they took."""

    lines: bytearray = field(default_factory=bytearray)
    kernels: frozenset[str] = frozenset()  # Those that made them, and on what hardware.
    rows: int = 0
    failed: int = 0  # Rows.
    cut_off: int = 0  # Samples.
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, more: "Work") -> None:
        self.lines += more.lines
        self.kernels |= more.kernels
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(more, name))


_COUNTS = [x.name for x in fields(Work) if x.type is int]
Asks = list[tuple[Any, SamplingParams]]
Task = Generator[Asks, list[RequestOutput], Work]
"""Answers one row. It yields prompts and is sent their results, or is thrown their ValueError."""


@dataclass
class _Entry:
    task: Task
    requests: list[Request] = field(default_factory=list)
    unfinished: int = 0
    answer: Work | None = None


def run_tasks(llm: LLM, tasks: Iterable[Task]) -> Iterator[Work]:
    """One item for each step, with the rows that are then complete, if any."""
    with llm._alone():
        line = _Line(llm, iter(tasks))
        while line.fill():
            yield line.step()


class _Line:
    def __init__(self, llm: LLM, tasks: Iterator[Task]) -> None:
        self._llm = llm
        self._engine = llm._engine
        self._tasks = tasks
        self._entries: deque[_Entry] = deque()
        self._owners: dict[str, _Entry] = {}
        self._serial = count()
        self._held = 0
        self._stats = llm.stats()
        self._kernels = frozenset({describe_kernels(self._engine.runner.setup.kernels)})

    def fill(self) -> bool:
        """Have a sample waiting for every slot. False once all is done."""
        waiting = self._engine.scheduler.waiting
        slots = self._engine.runner.capacity.slots
        for _ in range(_MOST_STARTED):
            if len(waiting) >= slots or self._held > _MOST_HELD:
                break
            if (task := next(self._tasks, None)) is None:
                break
            self._entries.append(_Entry(task))
            self._resume(self._entries[-1], None)
        return bool(self._entries)

    def step(self) -> Work:
        for request in self._engine.step():
            if not request.unfinished:
                entry = self._owners.pop(request.id)
                entry.unfinished -= 1
                if not entry.unfinished:
                    self._resume(entry, [one.output() for one in entry.requests])
        before = self._stats
        self._stats = self._engine.stats()
        work = _between(before, self._stats)
        work.kernels = self._kernels
        while self._entries and (answer := self._entries[0].answer):
            self._entries.popleft()
            self._held -= len(answer.lines)
            work.add(answer)
        return work

    def _resume(self, entry: _Entry, results: Any) -> None:
        try:
            asks = entry.task.send(results)
            while True:
                try:
                    entry.requests = [self._llm._request(str(next(self._serial)), *x) for x in asks]
                    break
                except ValueError as error:
                    asks = entry.task.throw(error)
        except StopIteration as end:
            entry.requests = []
            entry.answer = end.value
            self._held += len(end.value.lines)
        entry.unfinished = len(entry.requests)
        for request in entry.requests:
            self._owners[request.id] = entry
            self._engine.add(request)


def _between(before: Stats, after: Stats) -> Work:
    return Work(
        tokens=after.generated_tokens - before.generated_tokens,
        drafted=after.draft_tokens - before.draft_tokens,
        accepted=sum(after.accepted_by_position) - sum(before.accepted_by_position),
    )
