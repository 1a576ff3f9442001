"""Times each feature through the library, the server and `batch`. See docs/performance.md.

    python benchmarks/features.py '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}' sampling schema

The JSON holds the arguments of `LLM`. Whatever is compared takes turns, and the first round, which
may compile, is discarded. Each figure is the median of the other rounds' ratios.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from interfaces import COMMAND, Body, flags, in_batch, in_library, on_server, served

from mtp_jax import LLM, SamplingParams
from mtp_jax.llm import engine_of

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
GREEDY = {"temperature": 0}
FEATURES = {
    "greedy": GREEDY,
    "unfiltered": {},
    "top-p alone": {"top_p": 0.95},
    "top-k and top-p": {"top_k": 20, "top_p": 0.95},
    "penalties": GREEDY | {"presence_penalty": 1.5, "repetition_penalty": 1.1},
    "log-probabilities": GREEDY | {"logprobs": 5},
}
FIELDS = {
    "function_name": {"type": "string", "maxLength": 40},
    "category": {"enum": ["input_output", "parsing", "networking", "other"]},
    "description": {"type": "string", "maxLength": 200},
    "is_deprecated": {"type": "boolean"},
    "argument_count": {"type": "integer", "minimum": 0, "maximum": 20},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
VERBS = "closes", "opens", "reads", "parses"
THINGS = "a file", "a socket", "a header", "a list of names"
PARTS = "sampling", "schema", "prompts", "host", "start"
INTERFACES = "library", "server", "streamed", "batch"

Work = Callable[[], Any]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self.arguments = arguments
        self._stack = stack

    @cached_property
    def llm(self) -> LLM:
        return LLM(**self.arguments.engine)

    @cached_property
    def url(self) -> str:
        return self._stack.enter_context(served(self.arguments.engine, "Every program is compiled"))

    def sampling(self) -> None:
        for count in self.arguments.requests:
            rows = {name: self._bodies(count, 32, more) for name, more in FEATURES.items()}
            if count % 8 == 0:
                rows["n = 8"] = self._bodies(count // 8, 32, {"n": 8})
            self._table(f"{count} at once", rows, count * self.arguments.tokens)

    def schema(self) -> None:
        """Each free answer is as long as its constrained twin, so that prefill weighs the same."""
        asks = [f"Describe in JSON a function that {do} {it}.\n" for do in VERBS for it in THINGS]
        usual = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "max_tokens": 256}
        bodies = [
            PLAIN | usual | {"prompt": self.llm.tokenize(ask), "seed": seed}
            for seed, ask in enumerate(asks)
        ]
        for count in self.arguments.requests:
            constrained = [body | {"structured_outputs": {"json": SCHEMA}} for body in bodies]
            constrained = constrained[: max(count, 4)]
            lengths = in_library(self.llm, constrained)
            free = [
                body | {"max_tokens": length, "ignore_eos": True}
                for body, length in zip(bodies, lengths, strict=False)
            ]
            rows = {"free text": free, "schema": constrained}
            self._table(f"{count} at once", rows, sum(lengths), at_once=count)

    def prompts(self) -> None:
        for length in self.arguments.prompts:
            bodies = self._bodies(1, length - 1, GREEDY | {"max_tokens": 1})
            prompt = {"prompt_token_ids": bodies[0]["prompt"]}
            score = partial(self.llm.score, prompt, use_tqdm=False)
            self._table(f"{length} tokens", {"prefill": bodies}, length, others={"score": score})

    def host(self) -> None:
        """The processor time of the thread that steps the engine, which excludes its waiting."""
        engine = engine_of(self.llm)
        times = []
        for _ in range(1 + self.arguments.rounds):
            for seed in range(32):
                params = SamplingParams(top_k=20, seed=seed, max_tokens=300, ignore_eos=True)
                engine.add(engine.new_request(str(seed), {"prompt_token_ids": [seed]}, params))
            while len(engine.step()) < 32:
                pass
            began = time.thread_time()
            for _ in range(60):
                engine.step()
            for seed in range(32):  # This counts the text too, whenever that is made.
                self.llm.abort_request(str(seed))
            times.append((time.thread_time() - began) / 60)
        print(f"\nThe host takes {1000 * statistics.median(times[1:]):.2f} ms a step, 32 at once.")

    def start(self) -> None:
        """With no C++ library and no XLA program in the cache."""
        engine = self.arguments.engine
        generate = [*COMMAND, "generate", "Close the file.", "--max-tokens=16", *flags(engine)]
        for name in ("generate", "serve"):
            with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
                hub = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
                env = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": hub}
                env.pop("JAX_COMPILATION_CACHE_DIR", None)
                began = time.perf_counter()
                if name == "serve":
                    stack.enter_context(served(engine, "Ready at", env))
                else:
                    subprocess.run(generate, env=env, check=True, capture_output=True)
                print(f"The first {name} takes {time.perf_counter() - began:.0f} s.", flush=True)

    def _bodies(self, count: int, length: int, more: Body) -> list[Body]:
        prompts = np.random.default_rng(0).integers(10, 256, size=(count, length)).tolist()
        usual = PLAIN | {"max_tokens": self.arguments.tokens, "ignore_eos": True}
        return [usual | more | {"prompt": ids, "seed": seed} for seed, ids in enumerate(prompts)]

    def _work(self, interface: str, bodies: list[Body], at_once: int) -> Work:
        ask: Callable[[list[Body]], Any]
        if interface in ("library", "batch"):
            ask = partial(in_library if interface == "library" else in_batch, self.llm)
        else:
            ask = partial(on_server, self.url, stream=interface == "streamed")
        return lambda: [ask(bodies[at : at + at_once]) for at in range(0, len(bodies), at_once)]

    def _table(
        self,
        title: str,
        rows: dict[str, list[Body]],
        tokens: int,
        at_once: int = 0,
        others: dict[str, Work] | None = None,
    ) -> None:
        """Print speeds as multiples of the first. The `others` exist only in the library."""
        interfaces = self.arguments.interfaces
        cells = {
            (name, interface): self._work(interface, bodies, at_once or len(bodies))
            for name, bodies in rows.items()
            for interface in interfaces
        }
        cells |= {(name, "library"): work for name, work in (others or {}).items()}
        rounds = [list(map(seconds, cells.values())) for _ in range(1 + self.arguments.rounds)]
        times = np.array(rounds[1:])
        ratios = dict(zip(cells, np.median(times[:, :1] / times, axis=0), strict=True))
        speed = tokens / np.median(times[:, 0])
        print(f"\n| {title}, where 1 is {speed:,.0f} tokens/s | {' | '.join(interfaces)} |")
        for name in dict.fromkeys(name for name, _ in cells):
            shown = [f"{ratios[name, x]:.2f}" if (name, x) in ratios else "" for x in interfaces]
            print(f"| {name} | {' | '.join(shown)} |", flush=True)


def seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each feature through each interface.")
    parser.add_argument("engine", type=json.loads, help="The arguments of LLM, as JSON.")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompts", nargs="+", type=int, default=[512, 8192, 32768])
    parser.add_argument("--tokens", type=int, default=128, help="The length of each answer.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        benchmark = Benchmark(arguments, stack)
        for part in arguments.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
