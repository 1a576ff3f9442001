"""Where a decode step's time goes on a CPU, by XLA's profiler.

Batch 1, on random weights of Qwen3.5-0.8B's shape. Plain steps and steps with drafts take turns.
"""

import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from mtp_jax import LLM
from mtp_jax.engine.programs import jitted
from mtp_jax.tools.bench.contenders import Ours
from mtp_jax.tools.bench.profile import tracing

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
K = 3
STEPS = 4
ROUNDS = 9


def kinds(hlo: str, k: int) -> dict[str, str]:
    """By instruction. Loops and branches are left out, since their bodies count."""
    found = {}
    for name, text in re.findall(r"%([\w.-]+) = (.*)", hlo):
        if re.search(r'target="mtp_jax_\w*multiply', text):
            drafting = k and text.startswith("f32[1,")
            found[name] = "the drafts' matmuls" if drafting else "the window's matmuls"
        elif 'target="mtp_jax_' in text:
            found[name] = "attention and the delta rule"
        elif not re.search(r" (while|conditional|call)\(", text):
            found[name] = "norms, gates and sampling"
    return found


def profile(llm: LLM, kind_of: dict[str, str]) -> Counter:
    """Milliseconds a step, by kind."""
    spent = Counter()
    traces = []
    with tracing(traces):
        for _ in range(STEPS):
            llm.step()
    (trace,) = traces
    for event in (x for plane in trace.planes for line in plane.lines for x in line.events):
        if event.name in kind_of:
            spent[kind_of[event.name]] += event.duration_ns / 1e6 / STEPS
    return spent


def main() -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=1, max_model_len=1024)
    engine = llm._engine
    runner = llm._engine.runner
    rounds = defaultdict(list)
    engine.runs_ahead = False
    kinds_by_k = {}
    llm.add_request("one", {"prompt_token_ids": [1] * 32}, Ours(llm)._greedy(None))
    llm.step()
    for k in (0, K):
        arguments = runner.setup, runner.weights, runner.state, runner.decode_batch([], k, {}, 1)
        kinds_by_k[k] = kinds(jitted.decode.lower(*arguments).compile().as_text(), k)
    for engine.k in (0, K) * ROUNDS:
        for kind, spent in profile(llm, kinds_by_k[engine.k]).items():
            rounds[engine.k, kind].append(spent)
    for (k, kind), spent in sorted(rounds.items()):
        print(f"k={k}, {kind}: {statistics.median(spent):.1f} ms a step")


if __name__ == "__main__":
    main()
