"""The step loop, which joins the scheduler, the device and the requests."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from mtp_jax.drafters.auto import AUTO, Chooser, Drafts, choices
from mtp_jax.engine.outputs import Stats
from mtp_jax.engine.pending_step import PendingStep
from mtp_jax.engine.request import Request, Sample
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scheduler.scheduler import Scheduler
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Frontend


class Engine:
    def __init__(
        self, runner: Runner, frontend: Frontend, k: Drafts, processed_logprobs: bool
    ) -> None:
        self.runner = runner
        self.frontend = frontend
        self.k = k  # Drafts per step. It may change between any two steps.
        self.script: Callable[[Sample], Sequence[int]] | None = None  # Replaces the head's drafts.
        self.runs_ahead = True  # A script then meets samples whose latest step is still unread.
        self.chooser = Chooser()
        self.requests: dict[str, Request] = {}  # Those whose last output has yet to be given.
        self._processed_logprobs = processed_logprobs
        self._interrupted: list[Request] = []
        self._ahead: PendingStep | None = None
        self._last_read = 0.0
        self._counts = Stats(accepted_by_position=[0] * max(self.choices))
        self.scheduler = self._new_scheduler()

    @property
    def choices(self) -> tuple[int, ...]:
        """The numbers of drafts that a step may have."""
        return choices(self.k)

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise InputError(f"request {request.id!r} is already running")
        self.requests[request.id] = request
        for sample in request.samples:
            self.scheduler.add(sample)

    def abort(self, request_id: str) -> Request | None:
        if request := self.requests.pop(request_id, None):
            for sample in request.samples:
                if sample.finish_reason is None:
                    self.scheduler.remove(sample)
                    sample.finish("abort")
        return request

    def step(self) -> list[Request]:
        """Read one prefill or one decode, and return the requests that gained a token or ended."""
        try:
            advanced = self._interrupted or self._advance()
        except BaseException as error:
            self._start_afresh(error)
            raise
        self._interrupted = []
        advanced = [request for request in advanced if self.requests.get(request.id) is request]
        for request in advanced:
            if not request.unfinished:
                del self.requests[request.id]
        return advanced

    def clear(self) -> None:
        """Drop every request, and the state with them."""
        self.runner.reset()
        self._ahead = None
        self.requests = {}
        self._interrupted = []
        self.scheduler = self._new_scheduler()

    def forget_prefixes(self) -> None:
        """The engine must be idle."""
        pool = self.scheduler.pool
        while pool.cache.idle:
            pool.free.append(pool.cache.evict())

    def stats(self) -> Stats:
        scheduler = self.scheduler
        capacity = self.runner.capacity
        return replace(
            self._counts,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            free_slots=len(scheduler.free_slots),
            pages=capacity.pages,
            free_pages=scheduler.pool.available,
            snapshots=capacity.snapshots,
            accepted_by_position=list(self._counts.accepted_by_position),
        )

    def warm_up(self) -> None:
        self.runner.warm_up(
            self.choices, Sampler.of(SamplingParams(), 0, [], [], self.frontend.vocab_size, False)
        )

    def move_in(self, sample: Sample) -> None:
        if sample.swapped is not None:
            self.runner.swap_in(sample)
            return
        request = sample.request
        vocab = self.frontend.vocab_size
        request.start()
        sampler = Sampler.of(
            request.params,
            sample.seed,
            request.prompt,
            request.ends,
            vocab,
            self._processed_logprobs,
        )
        self.runner.start(sample, sampler)

    def move_out(self, sample: Sample) -> None:
        self._counts.preemptions += 1
        self.runner.swap_out(sample)

    def restore(self, sample: Sample, snapshot: int) -> None:
        self.runner.restore(sample, snapshot)

    def _advance(self) -> list[Request]:
        flight = self._ahead if self._ahead and self._ahead.samples else self._launch()
        self._ahead = None
        if flight is None:
            return []
        if self.runs_ahead and not flight.may_reach_a_limit:
            self._ahead = self._launch()
        samples = self._land_prefill(flight) if flight.plan.blocks else self._land_decode(flight)
        for sample in samples:
            if sample.finish_reason is not None:
                self.scheduler.remove(sample)
        return list(dict.fromkeys(sample.request for sample in samples))

    def _launch(self) -> PendingStep | None:
        runner = self.runner
        plan = self.scheduler.plan(window=max(self.choices) + 1)
        if plan.blocks:
            results: Any = runner.prefill(plan.blocks, plan.snapshots)
            for sample, start in plan.blocks:
                sample.length = min(start + BLOCK, len(sample.prompt))
            self.scheduler.file(plan)
            return PendingStep(plan, results)
        if not (samples := plan.decoding):
            return None
        size = runner.decode_size(len(samples)) if self.k == AUTO else 0
        k = self.chooser.choose(size) if size else int(self.k)
        began = time.perf_counter()
        scripts = {row: self.script(x)[:k] for row, x in enumerate(samples)} if self.script else {}
        results = runner.decode(runner.decode_batch(samples, k, scripts))
        for sample in samples:
            sample.unread += k + 1
        return PendingStep(plan, results, k, size, stall=time.perf_counter() - began)

    def _read(self, flight: PendingStep, results: Any) -> tuple[Any, float]:
        """Wait for them. Also gives the seconds since the device can have started on them."""
        results = jax.device_get(results)
        began = max(flight.began, self._last_read)
        self._last_read = time.perf_counter()
        return results, self._last_read - began

    def _land_prefill(self, flight: PendingStep) -> list[Sample]:
        first, _ = self._read(flight, flight.results[0])
        hidden = flight.results[1]
        samples = flight.samples
        for row, (sample, start) in enumerate(flight.plan.blocks):
            if sample.scores_prompt and sample.finish_reason is None:
                self._score_prompt(sample, start, np.asarray(hidden)[row])
            if start + BLOCK >= len(sample.prompt) and sample.finish_reason is None:
                sample.take(first, row)
                self._counts.prompt_tokens += len(sample.prompt)
                self._counts.cached_tokens += sample.skipped
                self._counts.generated_tokens += len(sample.token_ids)
        return [sample for sample in samples if sample.token_ids or sample.finish_reason]

    def _score_prompt(self, sample: Sample, start: int, hidden: Float32[np.ndarray, "L H"]) -> None:
        request = sample.request
        following = sample.prompt[start + 1 : start + 1 + BLOCK]
        scores = self.runner.score_block(hidden, following)
        top = request.params.prompt_logprobs or 0
        for row in range(len(following)):
            if not scores.finite[row]:
                sample.fail_at(start + row + 1)
                return
            request.prompt_logprobs.append(request.logprobs(scores, row, top))

    def _land_decode(self, flight: PendingStep) -> list[Sample]:
        result, seconds = self._read(flight, flight.results)
        samples = flight.samples
        counts = []
        for row, sample in enumerate(flight.plan.decoding):
            if sample.finish_reason is None:
                accepted = int(result.accepted[row])
                before = len(sample.token_ids)
                sample.length += accepted + 1
                sample.unread -= flight.k + 1
                sample.take_step(result.scores, row, result.drafts[row].tolist(), accepted)
                self._count_step(flight.k, len(sample.token_ids) - before, accepted)
                counts.append(accepted)
        if flight.size:
            self.chooser.record(flight.size, flight.k, counts, seconds, flight.stall)
        return samples

    def _count_step(self, k: int, emitted: int, accepted: int) -> None:
        counts = self._counts
        counts.generated_tokens += emitted
        counts.drafts += k > 0
        counts.draft_tokens += k
        pairs = zip_longest(counts.accepted_by_position, [1] * accepted, fillvalue=0)
        counts.accepted_by_position = list(map(sum, pairs))

    def _new_scheduler(self) -> Scheduler[Sample]:
        capacity = self.runner.capacity
        # A cycle of references would hold the device's memory until the garbage collector ran.
        mover = weakref.proxy(self)
        return Scheduler(
            capacity.slots, capacity.pages, capacity.snapshots, capacity.blocks_per_step, mover
        )

    def _start_afresh(self, error: BaseException) -> None:
        """After a step that broke off, host and device may disagree: nothing that ran may go on."""
        requests = self.requests
        self.clear()
        self.requests = requests
        for request in requests.values():
            for sample in request.samples:
                if sample.finish_reason is None and (
                    sample.length or sample.pages or sample.swapped
                ):
                    sample.finish("error", f"a step was interrupted by {error!r}")
                elif sample.finish_reason is None:
                    self.scheduler.add(sample)
            if not request.unfinished:
                self._interrupted.append(request)
