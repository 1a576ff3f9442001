"""The engine's thread, and the tickets through which the event loop talks to it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import SimpleQueue

from mtp_jax import LLM, RequestOutput
from mtp_serve.errors import ApiError
from mtp_serve.jobs import Job, refusing
from mtp_serve.metrics import Metrics, Timeline

log = logging.getLogger("mtp_serve")


class Ticket:
    """The engine's thread replaces its results, so a slow reader costs it no time and no memory."""

    def __init__(self, name: str, jobs: Sequence[Job], streamed: bool, arrived: float) -> None:
        self.ids = [f"{name}-{index}" for index in range(len(jobs))]
        self.jobs = jobs
        self.streamed = streamed
        self.arrived = arrived
        self.results: list[RequestOutput | None] = [None] * len(jobs)
        self.unfinished = sum(job.params.n for job in jobs)  # In samples.
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def news(self) -> tuple[list[RequestOutput | None], bool]:
        """Wait for a change; give the latest results, and whether they are the last."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        done = not self.unfinished  # Read first: the results are written first.
        return list(self.results), done


class Worker:
    """Its public methods are for the event loop, and the rest run in the engine's thread."""

    def __init__(self, llm: LLM, metrics: Metrics, queue_limit: int) -> None:
        self.refusal: str | None = "the engine is warming up"  # Why it takes no requests.
        self.failed = False
        self._llm = llm
        self._metrics = metrics
        self._most = metrics.stats.free_slots + queue_limit
        self._open: set[Ticket] = set()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._running: dict[str, tuple[Ticket, int, Timeline]] = {}
        self._changed: list[Ticket] = []
        self._stopped = False

    def start(self, on_warm: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_warm = on_warm
        self._thread.start()

    def check(self, samples: int = 0) -> None:
        """Refuse if the engine cannot take so many more. An idle one takes any request."""
        if self.refusal:
            raise ApiError(503, self.refusal)
        load = sum(x.unfinished for x in self._open if not x.error) if samples else 0
        if load and load + samples > self._most:
            raise ApiError(429, f"the queue is full: {load} of {self._most} samples are unfinished")

    def submit(self, ticket: Ticket) -> None:
        """Its first news is that the engine has taken it."""
        self.check(ticket.unfinished)
        self._open.add(ticket)
        self._inbox.put(partial(self._add, ticket))

    def close(self, ticket: Ticket) -> None:
        if ticket in self._open:
            self._open.remove(ticket)
            if ticket.unfinished:
                self._inbox.put(partial(self._abort, ticket))

    def stop(self, reason: str, status: int = 503) -> None:
        """Answer whatever is unfinished with an error, and take nothing more."""
        self.refusal = reason
        self._stopped = True
        self._inbox.put(None)
        for ticket in self._open:
            if ticket.unfinished:
                ticket.error = ApiError(status, reason)
                ticket.changed.set()

    def ended(self, seconds: float) -> bool:
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._llm.warm_up()
            self._post(self._warmed)
            while self._take_orders():
                self._report()
                if self._running:
                    self._step()
                    self._report()
        except BaseException as error:
            log.exception("The engine has failed")
            self.failed = True
            self._post(self.stop, f"the engine has failed: {type(error).__name__}: {error}"[:400])

    def _warmed(self) -> None:
        if not self._stopped:
            self.refusal = None
            self._on_warm()

    def _take_orders(self) -> bool:
        """Wait for one if idle. Those that come meanwhile wait for the step, lest it starve."""
        for _ in range(max(self._inbox.qsize(), not self._running)):
            if (order := self._inbox.get()) is None:
                return False
            order()
        return True

    def _add(self, ticket: Ticket) -> None:
        try:
            for index, (name, job) in enumerate(zip(ticket.ids, ticket.jobs, strict=True)):
                with refusing("prompt"):
                    self._llm.add_request(name, job.prompt, job.params)
                self._running[name] = ticket, index, Timeline(job.params, ticket.arrived)
        except ApiError as error:
            self._abort(ticket, counted=False)
            ticket.error = error
        self._changed.append(ticket)

    def _abort(self, ticket: Ticket, *, counted: bool = True) -> None:
        for name in ticket.ids:
            if name in self._running:
                *_, timeline = self._running.pop(name)
                if (result := self._llm.abort_request(name)) and counted:
                    self._metrics.finished(timeline, result)

    def _step(self) -> None:
        results = self._llm.step()
        now = time.monotonic()
        for result in results:
            ticket, index, timeline = self._running[result.request_id]
            ticket.results[index] = result
            self._metrics.advanced(timeline, now)
            if result.finished:
                del self._running[result.request_id]
                self._metrics.finished(timeline, result)
                ticket.unfinished -= len(result.outputs)
            if ticket.streamed or not ticket.unfinished:
                self._changed.append(ticket)

    def _report(self) -> None:
        self._metrics.update(self._llm.stats())
        if changed := self._changed:
            self._changed = []
            self._post(_wake, changed)

    def _post(self, callback: Callable[..., None], *arguments: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)


def _wake(tickets: Iterable[Ticket]) -> None:
    for ticket in tickets:
        ticket.changed.set()
