"""Runs rows through an engine, keeping it full, and returns their answers in the rows' order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mtp_jax.batch.results import Results
from mtp_jax.engine.engine import Engine
from mtp_jax.engine.kernel_selection import describe_kernels
from mtp_jax.engine.outputs import RequestOutput
from mtp_jax.engine.request import Request
from mtp_jax.errors import InputError
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Prompt

# No new row starts while this many bytes of answers are waiting for an earlier, longer one.
_MAX_HELD_BYTES = 256 << 20
# A long run of bad rows fills no slot. This limit lets their errors be written as they come.
_MAX_STARTS_PER_STEP = 4096

Prompts = list[tuple[Prompt, SamplingParams]]
Task = Generator[Prompts, list[RequestOutput], Results]
"""A coroutine that answers one row.

It yields prompts and is sent their outputs, as often as it likes, and then returns the row's
lines. If the engine refuses one of the prompts, none runs, and the InputError is thrown into it.
"""


@dataclass
class _Entry:
    """A task that has started, with the requests that it is waiting for, or else its answer."""

    task: Task
    requests: list[Request] = field(default_factory=list)
    unfinished: int = 0
    answer: Results | None = None


def run_tasks(engine: Engine, tasks: Iterable[Task]) -> Iterator[Results]:
    """Yield once for each step of the engine, with any rows that can then be written."""
    with engine.exclusive():
        queue = _TaskQueue(engine, iter(tasks))
        while queue.fill():
            yield queue.step()


class _TaskQueue:
    """The tasks that have started and have not been written, in the order of their rows."""

    def __init__(self, engine: Engine, tasks: Iterator[Task]) -> None:
        self._engine = engine
        self._tasks = tasks
        self._entries: deque[_Entry] = deque()
        self._entry_of_request: dict[str, _Entry] = {}
        self._request_ids = map(str, count())
        self._held_bytes = 0
        self._stats = engine.stats()
        self._kernels = frozenset({describe_kernels(engine.setup.kernels)})

    def fill(self) -> bool:
        """Start tasks until a sequence is waiting for every slot. Return False when all is done."""
        engine = self._engine
        for _ in range(_MAX_STARTS_PER_STEP):
            if engine.num_waiting >= engine.capacity.slots or self._held_bytes > _MAX_HELD_BYTES:
                break
            task = next(self._tasks, None)
            if task is None:
                break
            entry = _Entry(task)
            self._entries.append(entry)
            self._resume(entry, None)
        return bool(self._entries)

    def step(self) -> Results:
        """Run one step of the engine, and take the finished rows from the front of the queue."""
        for request in self._engine.step():
            if not request.unfinished:
                entry = self._entry_of_request.pop(request.id)
                entry.unfinished -= 1
                if not entry.unfinished:
                    self._resume(entry, [one.output() for one in entry.requests])
        results = self._count_step()
        while self._entries and self._entries[0].answer is not None:
            answer = self._entries[0].answer
            self._entries.popleft()
            self._held_bytes -= len(answer.lines)
            results.add(answer)
        return results

    def _resume(self, entry: _Entry, outputs: Any) -> None:
        """Send a task its outputs, or None to start it. Queue its next prompts, if it has any."""
        try:
            entry.requests = self._next_requests(entry.task, outputs)
        except StopIteration as end:
            entry.requests = []
            entry.answer = end.value
            self._held_bytes += len(end.value.lines)
        entry.unfinished = len(entry.requests)
        for request in entry.requests:
            self._entry_of_request[request.id] = entry
            self._engine.add(request)

    def _next_requests(self, task: Task, outputs: Any) -> list[Request]:
        """Raises StopIteration, with the row's answer, when the task returns."""
        prompts = task.send(outputs)
        while True:
            try:
                return [
                    self._engine.new_request(next(self._request_ids), prompt, params)
                    for prompt, params in prompts
                ]
            except InputError as error:
                prompts = task.throw(error)

    def _count_step(self) -> Results:
        before = self._stats
        after = self._engine.stats()
        self._stats = after
        return Results(
            kernels=self._kernels,
            tokens=after.generated_tokens - before.generated_tokens,
            drafted=after.draft_tokens - before.draft_tokens,
            accepted=sum(after.accepted_by_position) - sum(before.accepted_by_position),
        )
