"""Drives an engine through arranged traffic, and compares each request with its reference."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import jax
import numpy as np

from mtp_jax import LLM, SamplingParams
from mtp_jax.engine.programs.state import State
from mtp_jax.engine.scheduler.scheduler import Scheduler

LIMIT = 320


@dataclass
class Job:
    prompt: list[int]
    params: SamplingParams
    salt: str | None = None

    @property
    def ids(self):
        return {"prompt_token_ids": self.prompt, "cache_salt": self.salt}

    def having(self, **params):
        return replace(self, params=replace(self.params, **params))


def job(length, salt=0, **params):
    """A random prompt. Unless told otherwise it is sampled, and reports log-probabilities."""
    prompt = np.random.default_rng([length, salt]).integers(256, size=length).tolist()
    usual = {"max_tokens": 12, "seed": 1000 * length + salt, "logprobs": 5, "ignore_eos": True}
    return Job(prompt, SamplingParams(**usual | params))


def outcome(result):
    """All that the promise covers. The floats in it compare exactly."""
    return result.prompt_logprobs, [replace(out, steps=None) for out in result.outputs]


def chosen_logprobs(out):
    return [x[token].logprob for token, x in zip(out.token_ids, out.logprobs, strict=True)]


class Rig:
    """Its arrays have one shape whatever a test asks for, so that tests share compiled programs."""

    def __init__(self, folder, **options):
        self.folder = folder
        self.llm = LLM(folder, **{"max_num_seqs": 16, "max_model_len": LIMIT} | options)
        self.engine = self.llm._engine._loop
        self.runner = self.llm._engine._runner
        self.runner.borrows = False  # Every step has its own bucket, whatever ran before.
        self.vocab = self.engine.frontend.vocab_size
        self.references = {}
        self.reset()

    @property
    def scheduler(self):
        return self.engine.scheduler

    @property
    def flags(self):
        """Under these a command shares the rig's compiled programs."""
        sizes = "--max-num-seqs", 16, "--max-model-len", LIMIT, "--enable-prefix-caching"
        model = "--model", self.folder, "--dtype", self.runner.setup.dtype
        return *model, *sizes, "--num-speculative-tokens", 2

    @property
    def sizes(self):
        """The same as options."""
        return {"max_num_seqs": 16, "max_model_len": LIMIT, "enable_prefix_caching": True}

    @property
    def preemptions(self):
        return self.llm.stats().preemptions - self._preemptions

    def reset(self, k=0, slots=16, pages=None, blocks=1, snapshots=0):
        """A fresh state, of which the scheduler may use only so much."""
        self.engine.clear()
        self.engine.k = k
        self.engine.script = None
        self.engine.runs_ahead = True
        self.engine.scheduler = Scheduler(
            slots,
            pages or self.runner.capacity.pages,
            snapshots,
            blocks,
            self.runner.setup.config.is_recurrent,
        )
        self._preemptions = self.llm.stats().preemptions
        self.latest = {}
        self.history = {}
        self._expected = {}
        self._right = {}

    def reference(self, one):
        """The request run alone, with no speculation. It resets the engine."""
        if (key := repr(one)) not in self.references:
            self.reset()
            (self.references[key],) = self.llm.generate(one.ids, one.params)
        return self.references[key]

    def begin(self, jobs, **engine):
        """Work out the references of the jobs that will be added, then reset the engine."""
        for one in jobs:
            self.reference(one)
        self.reset(**engine)

    def add(self, name, one, right=None):
        """`right` scripts the drafts: how many are right, or a function of the tokens so far."""
        self._expected[name] = self.references[repr(one)]
        if right is not None:
            self._right[name] = right
            self.script(self._drafts)
        self.llm.add_request(name, one.ids, one.params)

    def script(self, drafts):
        """`drafts` replaces the head's. Steps are taken in turns, so that it sees every token."""
        self.engine.script = drafts
        self.engine.runs_ahead = False

    def step(self):
        for result in self.llm.step():
            self.latest[result.request_id] = result
            self.history.setdefault(result.request_id, []).append(result)

    def step_until_tokens(self, name, count=1):
        while name not in self.latest or len(self.latest[name].outputs[0].token_ids) < count:
            self.step()

    def abort(self, name):
        """Abort a request, and check what it had produced."""
        result = self.llm.abort_request(name)
        expected = self._expected.pop(name)
        for out, whole in zip(result.outputs, expected.outputs, strict=True):
            assert out.token_ids == whole.token_ids[: len(out.token_ids)]
            assert out.logprobs == whole.logprobs[: len(out.token_ids)]
        return result

    def finish(self, but=()):
        """Run to the end, and check every request against its reference."""
        while self.llm.has_unfinished_requests():
            self.step()
        for name, expected in self._expected.items():
            if name not in but:
                assert outcome(self.latest[name]) == outcome(expected), f"request {name}"
        assert not self.scheduler.running

    def check(self, jobs, right=None, **engine):
        """Run the jobs together, check them, and return the first output of each."""
        self.begin(jobs, **engine)
        for index, one in enumerate(jobs):
            self.add(str(index), one, right)
        self.finish()
        return [self.latest[str(index)].outputs[0] for index in range(len(jobs))]

    def decoding_padded_to(self, size):
        """Keep to one bucket while the batch drains, which spares compiling the smaller ones."""
        return mock.patch.object(self.runner, "decode_size", return_value=size)

    def prefill_padded_to(self, size):
        padded = partial(type(self.runner).prefill, self.runner, size=size)
        return mock.patch.object(self.runner, "prefill", padded)

    def sample(self, name):
        return self.engine.requests[name].sequences[0]

    def _drafts(self, sample):
        name = sample.request.id
        done = len(sample.token_ids)
        k = max(self.engine.choices)
        right = self._right.get(name, 0)
        right = right(done) if callable(right) else right
        coming = (self._expected[name].outputs[sample.index].token_ids[done:] + [0] * k)[:k]
        return [(token + (at >= right)) % self.vocab for at, token in enumerate(coming)]


def on_host(tree):
    return jax.tree.map(np.array, tree)


def poison(rig, value, slots=slice(None), pages=slice(None)):
    def fill(where, array):
        if array.dtype == np.float32:
            array[where] = value
        return jax.device_put(array)

    state = on_host(rig.runner.state)
    held = jax.tree.map(lambda array: fill(slots, array), state.slots)
    rig.runner._state = State(held, jax.tree.map(lambda array: fill(pages, array), state.pages))


def varied(k):
    """A script whose accepted count wanders over 0 to k."""
    return lambda done: (done * done + done // 3 + 1) % (k + 1)


@contextmanager
def compilations():
    """Tracing counts too, since a program found in the cache on disk would stall all the same."""
    events = []

    def listen(event, duration, **about):
        if event.startswith("/jax/core/compile/"):
            events.append(about)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
