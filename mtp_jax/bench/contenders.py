"""The engine and transformers. Each method does its work once, greedily, and times it."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax

from mtp_jax.engine.auto import AUTO, Drafts, choices
from mtp_jax.engine.limits import MAX_DRAFTS, pages_for
from mtp_jax.engine.params import SamplingParams
from mtp_jax.engine.request import Sample
from mtp_jax.errors import missing_extra
from mtp_jax.llm import LLM

Prompts = Sequence[list[int]]
COMMON_TOKENS = 8192
"""Random text keeps to the ids below this, as real text mostly keeps to the drafts' shortlist."""


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def right_drafts(acceptance: float, steps: int, skip: int) -> Iterator[int]:
    """How many drafts are right at each step, if each is so with the probability `acceptance`.

    Evenly spaced quantiles, in a mixed order, give any `steps` in a row the mean of many.
    """
    order = sorted(range(steps), key=lambda step: step * 0.618034 % 1)
    for turn in islice(cycle(order), skip, None):
        yield sum((turn + 0.5) / steps < acceptance**depth for depth in range(1, MAX_DRAFTS + 1))


class Ours:
    """The engine, driven through its public step loop."""

    def __init__(self, llm: LLM) -> None:
        self._llm, self._engine = llm, llm._engine
        self._answers: dict[tuple[int, ...], list[int]] = {}
        # Random weights would choose rare tokens all the time, which no text does.
        common = range(min(COMMON_TOKENS, self._engine.frontend.vocab_size))
        self._bias = dict.fromkeys(common, 100.0) if llm._options.load_format == "dummy" else None

    def prefill(self, prompt: list[int]) -> Timing:
        self._llm.reset_prefix_cache()
        start = time.perf_counter()
        self._llm.generate({"prompt_token_ids": prompt}, self._greedy(1), use_tqdm=False)
        return Timing(len(prompt), time.perf_counter() - start)

    def decode(self, prompts: Prompts, k: Drafts, steps: int, acceptance: float | None) -> Timing:
        """With `acceptance`, the head runs but each draft is right with that probability."""
        llm, engine, runner = self._llm, self._engine, self._engine.runner
        if acceptance is not None and k:
            self._learn_answers(prompts, max(choices(k)), steps)
        engine.k = k
        for one in engine.choices if k == AUTO else ():  # It would put off compiling them.
            runner.decode(runner.decode_batch([], one, {}, runner.decode_size(len(prompts))))
        for index, prompt in enumerate(prompts):
            llm.add_request(str(index), {"prompt_token_ids": prompt}, self._greedy(None))
        samples = [request.samples[0] for request in engine.requests.values()]
        try:
            engine.runs_ahead = False  # So that no step is under way as the clock starts.
            if acceptance is not None and k:
                engine.script = self._script(acceptance, steps)
            while not all(sample.token_ids or sample.finish_reason for sample in samples):
                llm.step()
            before, start = sum(len(sample.token_ids) for sample in samples), time.perf_counter()
            for step in range(steps):
                engine.runs_ahead = step + 1 < steps
                llm.step()
            seconds = time.perf_counter() - start
            if len(engine.scheduler.running) < len(samples):
                raise ValueError(
                    f"{len(samples)} requests did not all run for {steps} steps: the logits are "
                    "NaN, or --max-model-len or the KV pool is too small"
                )
            return Timing(sum(len(sample.token_ids) for sample in samples) - before, seconds)
        finally:
            engine.script, engine.runs_ahead = None, True
            for index in range(len(prompts)):
                llm.abort_request(str(index))

    def _learn_answers(self, prompts: Prompts, k: int, steps: int) -> None:
        """Drafts cannot change an answer, so one run tells which drafts are right in any other."""
        blocks = sum(pages_for(len(prompt)) for prompt in prompts)
        length = (steps + blocks // self._engine.runner.capacity.blocks_per_step + 1) * (k + 1)
        if any(len(self._answers.get(tuple(prompt), ())) < length for prompt in prompts):
            self._engine.k = 0
            batch = [{"prompt_token_ids": prompt} for prompt in prompts]
            for result in self._llm.generate(batch, self._greedy(length), use_tqdm=False):
                self._answers[tuple(result.prompt_token_ids)] = result.outputs[0].token_ids

    def _script(self, acceptance: float, steps: int) -> Callable[[Sample], list[int]]:
        runs: dict[Sample, Iterator[int]] = {}

        def drafts(sample: Sample) -> list[int]:
            right = next(runs.setdefault(sample, right_drafts(acceptance, steps, len(runs))))
            coming = self._answers[tuple(sample.prompt)][len(sample.token_ids) :] + [0] * MAX_DRAFTS
            return [
                (token + (depth >= right)) % self._engine.frontend.vocab_size
                for depth, token in enumerate(coming[:MAX_DRAFTS])
            ]

        return drafts

    def _greedy(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logit_bias=self._bias
        )


class Transformers:
    """The forward pass with its cache, in a bare loop that spares it `generate`'s overhead."""

    def __init__(self, folder: Path, dtype: str, random: bool) -> None:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise missing_extra("--transformers", "transformers", error) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        models, kind = transformers.AutoModelForCausalLM, getattr(torch, dtype)
        if random:
            config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
            model = models.from_config(config, dtype=kind)
        else:
            model = models.from_pretrained(folder, dtype=kind)
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self._torch, self._model = torch, model.to(device).eval()
        self.version: str = transformers.__version__

    def prefill(self, prompt: list[int]) -> Timing:
        start = time.perf_counter()
        self._forward([prompt], None)
        return Timing(len(prompt), time.perf_counter() - start)

    def decode(self, prompts: Prompts, steps: int) -> Timing:
        shortest = min(map(len, prompts))
        tokens, cache = self._forward([prompt[-shortest:] for prompt in prompts], None)
        start = time.perf_counter()
        for _ in range(steps):
            tokens, cache = self._forward(tokens, cache)
        return Timing(steps * len(prompts), time.perf_counter() - start)

    def _forward(self, tokens: Prompts, cache: Any) -> tuple[Prompts, Any]:
        with self._torch.inference_mode():
            ids = self._torch.tensor(tokens, device=self._model.device)
            out = self._model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            return out.logits.argmax(-1).tolist(), out.cache
