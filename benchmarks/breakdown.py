"""Shows where a decode step's time goes on a CPU, using XLA's profiler.

It decodes one request on random weights of Qwen3.5-0.8B's shape, and alternates between steps with
and without drafts.
"""

import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from mtp_jax import LLM
from mtp_jax.llm import engine_of
from mtp_jax.tools.bench.engine_timer import EngineTimer
from mtp_jax.tools.bench.profile import tracing

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
K = 3
STEPS = 4
ROUNDS = 9


def kinds_of_work(hlo: str, k: int) -> dict[str, str]:
    """Classify each instruction, apart from loops and branches, whose bodies are counted."""
    found = {}
    for name, text in re.findall(r"%([\w.-]+) = (.*)", hlo):
        if re.search(r'target="mtp_jax_\w*multiply', text):
            drafting = k and text.startswith("f32[1,")
            found[name] = "the drafter's matmuls" if drafting else "the target model's matmuls"
        elif 'target="mtp_jax_' in text:
            found[name] = "attention and the delta rule"
        elif not re.search(r" (while|conditional|call)\(", text):
            found[name] = "norms, gates and sampling"
    return found


def profile(llm: LLM, kind_of: dict[str, str]) -> dict[str, float]:
    """Return the milliseconds that a step spends on each kind of work."""
    traces: list[Any] = []
    with tracing(traces):
        for _ in range(STEPS):
            llm.step()
    milliseconds: dict[str, float] = defaultdict(float)
    for plane in traces[0].planes:
        for line in plane.lines:
            for event in line.events:
                if event.name in kind_of:
                    milliseconds[kind_of[event.name]] += event.duration_ns / 1e6 / STEPS
    return milliseconds


def main() -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=1, max_model_len=1024)
    engine = engine_of(llm)
    kinds = {k: kinds_of_work(engine.decode_hlo(1, k), k) for k in (0, K)}
    rounds = defaultdict(list)
    with engine.overriding(run_ahead=False):
        llm.add_request("one", {"prompt_token_ids": [1] * 32}, EngineTimer(llm).greedy(None))
        llm.step()
        for k in (0, K) * ROUNDS:
            with engine.overriding(k=k):
                for kind, milliseconds in profile(llm, kinds[k]).items():
                    rounds[k, kind].append(milliseconds)
    for (k, kind), timings in sorted(rounds.items()):
        print(f"k={k}, {kind}: {statistics.median(timings):.1f} ms a step")


if __name__ == "__main__":
    main()
