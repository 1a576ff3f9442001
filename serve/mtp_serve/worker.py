"""The thread that runs the engine, and the objects that it shares with the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Literal, TypeVar

from mtp_jax import LLM, CompletionOutput, Logprob, RequestOutput
from mtp_serve.errors import ApiError, internal_error, log
from mtp_serve.jobs import Job, as_bad_request
from mtp_serve.limits import MAX_WEIGHT
from mtp_serve.metrics import Metrics, Timeline

T = TypeVar("T")
PauseMode = Literal["abort", "wait", "keep"]
"""Whether the running requests end at once, run to their end, or go on after the pause."""
# Reports are so far apart for each running request, and at most so far in all.
_SECONDS_EACH, _MOST_SECONDS = 0.003, 0.05


@dataclass
class _Sample:
    """Several deltas of one sample. The latest has the fields that do not accumulate."""

    latest: CompletionOutput
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)

    def add(self, delta: CompletionOutput) -> None:
        self.latest = delta
        self.texts.append(delta.text)
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs or ()

    def merged(self) -> CompletionOutput:
        return replace(
            self.latest,
            text="".join(self.texts),
            token_ids=self.token_ids,
            logprobs=None if self.latest.logprobs is None else self.logprobs,
        )


class Unread:
    """Merges the deltas of one prompt until they are taken. Any thread may use it.

    A client that reads slowly therefore gets fewer and larger chunks, and never delays the engine.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: RequestOutput | None = None
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._samples: dict[int, _Sample] = {}

    def add(self, delta: RequestOutput) -> None:
        with self._lock:
            self._latest = delta
            # Only the first delta has them, but each sample's first chunk repeats them.
            self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
            for output in delta.outputs:
                if output.index not in self._samples:
                    self._samples[output.index] = _Sample(output)
                self._samples[output.index].add(output)

    def take(self) -> RequestOutput | None:
        """One delta for everything since the previous call. None if nothing has ever been added."""
        with self._lock:
            latest = self._latest
            samples = self._samples
            self._samples = {}
        if latest is None:
            return None
        outputs = [samples[index].merged() for index in sorted(samples)]
        return replace(latest, outputs=outputs, prompt_logprobs=self._prompt_logprobs)


class PendingRequest:
    """An HTTP request, with a request to the engine for each of its prompts.

    Making one checks those and compiles their grammar, so the engine's thread never does.
    """

    def __init__(self, llm: LLM, name: str, job: Job, streamed: bool) -> None:
        self.ids = [f"{name}-{index}" for index in range(len(job.prompts))]
        with as_bad_request("prompt"):
            self.queue_calls = [
                llm.prepare_request(request_id, prompt, params)
                for request_id, (prompt, params) in zip(self.ids, job, strict=True)
            ]
        self.params = job.params
        self.weight = job.weight
        self.streamed = streamed
        self.arrived = time.monotonic()
        self.unread = [Unread() for _ in self.ids]
        self.unfinished = len(self.ids) * job.params.n  # In samples.
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def wait(self) -> bool:
        """Wait for a change. Return whether the next call of `take` gives all that is left."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        return not self.unfinished  # The engine writes `unread` before it.

    def take(self) -> list[RequestOutput | None]:
        """For each prompt, what is new since the previous call."""
        return [unread.take() for unread in self.unread]


class Worker:
    """Steps the engine in a thread of its own.

    The event loop calls the public methods, which pass commands to that thread through a queue.
    The private methods run in the engine's thread, except `_warmed`, which it posts to the loop.
    """

    def __init__(self, llm: LLM, metrics: Metrics, queue_limit: int) -> None:
        self.unavailable: str | None = "the engine is warming up"  # Why requests get a 503.
        self.failed = False
        self._llm = llm
        self._metrics = metrics
        self._max_samples = metrics.stats.free_slots + queue_limit
        self._requests: set[PendingRequest] = set()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        # By the engine's request id: the HTTP request, the index of the prompt, and its timings.
        self._running: dict[str, tuple[PendingRequest, int, Timeline]] = {}
        self._changed: list[PendingRequest] = []
        self._stopped = False
        self._pause: PauseMode | None = None
        self._held: list[PendingRequest] = []  # Those that came while it was paused or asleep.
        self._compiling: Future[None] | None = None  # The programs that only make steps faster.

    def start(self, on_warm: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_warm = on_warm
        self._thread.start()

    def check(self, samples: int = 0, weight: int = 0) -> None:
        """Raise an error unless the engine can take this much more. If idle, it takes any.

        Any thread may call it.
        """
        if self.unavailable:
            raise ApiError(503, self.unavailable)
        if not samples:
            return
        requests = [request for request in self._requests.copy() if not request.error]
        if requests and sum(request.weight for request in requests) + weight > MAX_WEIGHT:
            raise ApiError(429, "the queue is full: its requests hold too much memory")
        load = sum(request.unfinished for request in requests)
        if load and load + samples > self._max_samples:
            raise ApiError(
                429, f"the queue is full: {load} of {self._max_samples} samples are unfinished"
            )

    def submit(self, request: PendingRequest) -> None:
        """Queue a request. Its first change comes when the engine has accepted or refused it."""
        self.check(request.unfinished, request.weight)
        self._requests.add(request)
        self._inbox.put(partial(self._add, request))

    def close(self, request: PendingRequest) -> None:
        """Forget a request, and abort it if it is unfinished."""
        if request in self._requests:
            self._requests.remove(request)
            if request.unfinished:
                self._inbox.put(partial(self._abort, request))

    @property
    def is_paused(self) -> bool:
        return self._pause is not None

    async def call(self, action: Callable[[], T]) -> T:
        """Run `action` in the engine's thread, between two steps."""
        self.check()
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def command() -> None:
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)

        self._inbox.put(command)
        waiting = asyncio.wrap_future(result)
        while not (await asyncio.wait([waiting], timeout=1))[0]:
            self.check()  # The thread may have ended first.
        return waiting.result()

    async def pause(self, mode: PauseMode) -> None:
        """Hold new requests back. Return once the running ones have been dealt with."""
        await self.call(partial(self._set_pause, mode))
        while await self.call(lambda: self._pause == "wait" and bool(self._running)):
            await asyncio.sleep(0.01)

    async def resume(self) -> None:
        await self.call(partial(self._set_pause, None))

    def stop(self, reason: str) -> None:
        """Answer every unfinished request with a 503, and accept no more."""
        self.unavailable = reason
        self._stopped = True
        self._inbox.put(None)
        for request in self._requests:
            if request.unfinished:
                request.error = ApiError(503, reason)
                request.changed.set()

    def ended(self, seconds: float) -> bool:
        """Wait up to `seconds` for the thread to end, and return whether it and the compiler have.

        The compiler is told to stop, but is not waited for, since one program can take minutes.
        """
        if self._thread.is_alive():
            self._thread.join(seconds)
        was_compiling = bool(self._compiling and not self._compiling.done())
        if self._compiling:
            self._compiling.cancel()
        return not self._thread.is_alive() and not was_compiling

    def _run(self) -> None:
        try:
            self._compiling = self._llm.warm_up_in_background()
            self._post(self._warmed)
            self._post(self._compiling.add_done_callback, _log_compilation)
            while self._run_commands():
                if self._held and self._admits:
                    held, self._held = self._held, []
                    for request in held:
                        self._add(request)
                self._report()
                if self._steps:
                    self._step()
                    self._report()
        except BaseException as error:
            log.exception("The engine has failed")
            self.failed = True
            self._post(self.stop, f"the engine has failed: {type(error).__name__}: {error}"[:400])

    def _warmed(self) -> None:
        if not self._stopped:
            self.unavailable = None
            self._on_warm()

    def _run_commands(self) -> bool:
        """Run the queued commands, and return False if one of them is to stop.

        An idle engine waits for a command. Commands that arrive meanwhile are left until after the
        next step, so that a flood of them cannot starve the running requests.
        """
        count = self._inbox.qsize()
        if not count and not self._steps:
            count = 1
        for _ in range(count):
            command = self._inbox.get()
            if command is None:
                return False
            command()
        return True

    @property
    def _steps(self) -> bool:
        return bool(self._running) and self._pause != "keep"

    @property
    def _admits(self) -> bool:
        return not (self._pause or self._llm.is_sleeping())

    def _set_pause(self, mode: PauseMode | None) -> None:
        self._pause = mode
        if mode == "abort":
            ended = [self._llm.abort_request(name, delta=True) for name in self._running]
            self._hand_out(filter(None, ended))

    def _add(self, request: PendingRequest) -> None:
        if self._held or not self._admits:
            self._held.append(request)
            return
        try:
            for index, name in enumerate(request.ids):
                request.queue_calls[index]()
                self._running[name] = request, index, Timeline(request.params, request.arrived)
        except Exception as error:  # A request that could not be added leaves the engine usable.
            log.exception("A request could not be added")
            self._abort(request, counted=False)
            request.error = internal_error(error)
        self._changed.append(request)

    def _abort(self, request: PendingRequest, *, counted: bool = True) -> None:
        if request in self._held:
            self._held.remove(request)
        for name in request.ids:
            if name in self._running:
                _, _, timeline = self._running.pop(name)
                result = self._llm.abort_request(name)
                if result and counted:
                    self._metrics.aborted(timeline, result)

    def _step(self) -> None:
        """Steps follow one another for a moment, since to report each would slow fast ones down."""
        deadline = time.monotonic() + min(_SECONDS_EACH * len(self._running), _MOST_SECONDS)

        def is_due(advanced: list[str]) -> bool:
            now = time.monotonic()
            timelines = [self._running[name][2] for name in advanced]
            has_first_token = any(timeline.first is None for timeline in timelines)
            for timeline in timelines:
                self._metrics.stepped(timeline, now)
            self._metrics.update(self._llm.stats())
            return has_first_token or now >= deadline or not self._inbox.empty()

        self._hand_out(self._llm.step(deltas=True, until=is_due))

    def _hand_out(self, results: Iterable[RequestOutput]) -> None:
        for result in results:
            request, index, timeline = self._running[result.request_id]
            request.unread[index].add(result)
            self._metrics.advanced(timeline, result)
            if result.finished:
                del self._running[result.request_id]
                self._metrics.finished(timeline, result)
                request.unfinished -= timeline.params.n
            if request.streamed or not request.unfinished:
                self._changed.append(request)

    def _report(self) -> None:
        """Update the metrics, and wake the requests that have changed."""
        self._metrics.update(self._llm.stats())
        if changed := self._changed:
            self._changed = []
            self._post(_wake, changed)

    def _post(self, callback: Callable[..., None], *arguments: object) -> None:
        """Have the event loop run a callback."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)


def _log_compilation(compiling: Future[None]) -> None:
    if compiling.cancelled():
        return
    if error := compiling.exception():
        log.error("A program failed to compile, so steps stay padded and slower", exc_info=error)
    else:
        log.info("Every program is compiled")


def _wake(requests: Iterable[PendingRequest]) -> None:
    for request in requests:
        request.changed.set()
