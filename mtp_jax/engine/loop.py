"""The step loop, which joins the scheduler, the device and the requests."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from jaxtyping import Float32

from mtp_jax.engine.outputs import Stats
from mtp_jax.engine.params import SamplingParams
from mtp_jax.engine.request import Request, Sample
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.sampling import Sampler
from mtp_jax.engine.scheduler import Plan, Scheduler
from mtp_jax.ops import BLOCK
from mtp_jax.text.frontend import Frontend


class Engine:
    def __init__(
        self, runner: Runner, frontend: Frontend, k: int, processed_logprobs: bool
    ) -> None:
        self.runner, self.frontend = runner, frontend
        self.k = k  # Drafts per step. It may change between any two steps.
        self.script: Callable[[Sample], Sequence[int]] | None = None  # Replaces the head's drafts.
        self.requests: dict[str, Request] = {}  # Those whose last output has yet to be given.
        self._processed_logprobs = processed_logprobs
        self._interrupted: list[Request] = []
        self._counts = Stats(accepted_by_position=[0] * k)
        self.scheduler = self._new_scheduler()

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise ValueError(f"request {request.id!r} is already running")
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
        """Run one prefill or one decode, and return the requests that gained a token or ended."""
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
        self.requests, self._interrupted, self.scheduler = {}, [], self._new_scheduler()

    def forget_prefixes(self) -> None:
        """The engine must be idle."""
        pool = self.scheduler.pool
        while pool.cache.idle:
            pool.free.append(pool.cache.evict())

    def stats(self) -> Stats:
        scheduler, capacity = self.scheduler, self.runner.capacity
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
            self.k, Sampler.of(SamplingParams(), 0, [], [], self.frontend.vocab_size, False)
        )

    def move_in(self, sample: Sample) -> None:
        if sample.swapped is not None:
            self.runner.swap_in(sample)
            return
        request, vocab = sample.request, self.frontend.vocab_size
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
        plan = self.scheduler.plan(window=self.k + 1)
        samples = self._prefill(plan) if plan.blocks else self._decode(plan.decoding)
        for sample in samples:
            if sample.finish_reason is not None:
                self.scheduler.remove(sample)
        return list(dict.fromkeys(sample.request for sample in samples))

    def _prefill(self, plan: Plan[Sample]) -> Iterable[Sample]:
        first, hidden = self.runner.prefill(plan.blocks, plan.snapshots)
        for row, (sample, start) in enumerate(plan.blocks):
            sample.length = min(start + BLOCK, len(sample.prompt))
            if sample.scores_prompt and sample.finish_reason is None:
                self._score_prompt(sample, start, np.asarray(hidden)[row])
            if sample.length == len(sample.prompt) and sample.finish_reason is None:
                sample.take(first, row)
                self._counts.prompt_tokens += sample.length
                self._counts.cached_tokens += sample.skipped
                self._counts.generated_tokens += len(sample.token_ids)
        self.scheduler.file(plan)
        return dict.fromkeys(
            sample for sample, _ in plan.blocks if sample.token_ids or sample.finish_reason
        )

    def _score_prompt(self, sample: Sample, start: int, hidden: Float32[np.ndarray, "L H"]) -> None:
        request, following = sample.request, sample.prompt[start + 1 : start + 1 + BLOCK]
        scores, top = (
            self.runner.score_block(hidden, following),
            request.params.prompt_logprobs or 0,
        )
        for row in range(len(following)):
            if not scores.sound[row]:
                sample.fail_at(start + row + 1)
                return
            request.prompt_logprobs.append(request.logprobs(scores, row, top))

    def _decode(self, samples: list[Sample]) -> Iterable[Sample]:
        if samples:
            scripts = dict(enumerate(map(self.script, samples))) if self.script else {}
            result = self.runner.decode(self.runner.decode_batch(samples, self.k, scripts))
            for row, sample in enumerate(samples):
                accepted, before = int(result.accepted[row]), len(sample.token_ids)
                sample.length += accepted + 1
                sample.take_step(result.scores, row, result.drafts[row].tolist(), accepted)
                self._count_step(len(sample.token_ids) - before, accepted)
        return samples

    def _count_step(self, emitted: int, accepted: int) -> None:
        counts = self._counts
        counts.generated_tokens += emitted
        counts.drafts += self.k > 0
        counts.draft_tokens += self.k
        pairs = zip_longest(counts.accepted_by_position, [1] * accepted, fillvalue=0)
        counts.accepted_by_position = list(map(sum, pairs))

    def _new_scheduler(self) -> Scheduler[Sample]:
        capacity = self.runner.capacity
        return Scheduler(
            capacity.slots, capacity.pages, capacity.snapshots, capacity.blocks_per_step, self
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
