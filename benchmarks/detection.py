"""How often `verify` raises false alarms, and how often it catches planted faults.

    python benchmarks/detection.py dense|MoE|demo [SHARE OF THE USUAL SAMPLE] [SEED]

It needs the `test` and `transformers` extras. Every output has 128 tokens, and is judged twice:
with its log-probabilities, and by its tokens alone.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from testkit import ROOT

sys.path += [str(ROOT / "tests"), str(ROOT / "checkpoints" / "demo")]

from corpus import conversations

from mtp_jax import LLM, SamplingParams
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.llm import engine_of
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.verify import Oracle
from testkit.faults import FAULTS, corrupted, first_change, generated
from testkit.tiny import CONFIGS, write_checkpoint
from testkit.transformers_engine import Transformers

GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
TOP_K = replace(GREEDY, temperature=1, top_k=20)
TOP_P = replace(GREEDY, temperature=0.6, top_p=0.95)
# For each model: the outputs of each correct engine, and the greedy outputs with each fault.
SIZES = {"dense": (256, 48), "MoE": (256, 0), "demo": (64, 32)}
# For each precision of transformers: what `verify` is given as its engine_dtype.
ENGINE_DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "fp8": "fp8", "int4": "bfloat16"}
BASELINE_OUTPUTS = 12
PROMPT = 65  # One block that can come from the prefix cache, and one token more.
Scored = dict[bool, list[ScoredOutput]]  # The key says whether they keep their log-probabilities.
EVIDENCE = {True: "with log-probabilities", False: "tokens alone"}


def checkpoint(model: str, work: Path) -> Path:
    """Return the demo, or a random model with four layers, of which the last has attention."""
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    dense = CONFIGS["qwen3_5"] | {"text_config": CONFIGS["qwen3_5"]["text_config"] | layers}
    configs = {"dense": dense, "MoE": CONFIGS["qwen3_next"] | layers}
    return demo_folder() if model == "demo" else write_checkpoint(work, configs[model])


def prompts_for(model: str, llm: LLM, rng: np.random.Generator) -> Iterator[list[int]]:
    """Yield random tokens or, for the demo, the end of a held-out conversation with a question."""
    pairs = conversations(held_out=True) if model == "demo" else []
    while not pairs:
        yield rng.integers(256, size=PROMPT).tolist()
    while True:
        texts = [text for index in rng.integers(len(pairs), size=6) for text in pairs[index]][:-1]
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        yield llm.chat_prompt(turns, limit=10**5)["prompt_token_ids"][-PROMPT:]


class Bench:
    def __init__(self, folder: Path) -> None:
        dtypes = set(ENGINE_DTYPES.values())
        self.oracles = {dtype: Oracle({"model": folder}, dtype, {}) for dtype in dtypes}

    def score(self, dtype: str, rows: list[dict]) -> Scored:
        oracle = self.oracles[dtype]
        outputs, _ = oracle.reader.outputs(("", row) for row in rows)
        scored = oracle.score(outputs)
        tokens_alone = [replace(x, output=replace(x.output, logprobs=None)) for x in scored]
        return {True: scored, False: tokens_alone}

    def count_false_alarms(
        self, engine: str, dtype: str, rows: list[dict], baseline_rows: list[dict]
    ) -> Scored:
        """An alarm counts whether the output was judged alone or among the others."""
        judge = self.oracles[dtype].judge_scored
        baselines = self.score(dtype, baseline_rows)
        correct = self.score(dtype, rows)
        for with_logprobs, scored in correct.items():
            baseline = baselines[with_logprobs]
            together = judge([x.output for x in scored], scored, baseline)
            alone = [judge([x.output], [x], baseline).results[0] for x in scored]
            alarms = sum(
                "corrupted" in (a.verdict, b.verdict)
                for a, b in zip(together.results, alone, strict=True)
            )
            verdicts = dict(Counter(result.verdict for result in together.results))
            print(
                f"correct, {engine}, {EVIDENCE[with_logprobs]}: {alarms} false alarms in "
                f"{len(rows)}; {verdicts}; together {together.verdict}",
                flush=True,
            )
        return correct

    def count_caught(
        self, name: str, dtype: str, rows: list[dict], clean_rows: list[dict], correct: Scored
    ) -> None:
        """Count the outputs that a fault changed, and those caught among as many correct ones."""
        judge = self.oracles[dtype].judge_scored
        for with_logprobs, faulty in self.score(dtype, rows).items():
            mixed = faulty + correct[with_logprobs]
            results = judge([x.output for x in mixed], mixed, []).results[: len(rows)]
            num_changed = 0
            delays = []
            for result, row, clean in zip(results, rows, clean_rows, strict=True):
                onset = first_change(row, clean, with_logprobs)
                if onset is not None:
                    num_changed += 1
                    if result.verdict == "corrupted":
                        delays.append(result.finding.position - onset)
            print(
                f"{name}, {dtype}, {EVIDENCE[with_logprobs]}: caught {len(delays)} of "
                f"{num_changed}; tokens late: {sorted(Counter(delays).items())}",
                flush=True,
            )


def main(model: str, share: str = "1", seed: str = "2") -> None:
    with tempfile.TemporaryDirectory() as work:
        measure(model, checkpoint(model, Path(work)), float(share), int(seed))


def measure(model: str, folder: Path, share: float, seed: int) -> None:
    num_correct, num_faulty = (4 * round(share * size / 4) for size in SIZES[model])
    options = {"num_speculative_tokens": 2, "max_model_len": 256}
    ours = {dtype: LLM(folder, dtype=dtype, **options) for dtype in ("float32", "bfloat16")}
    source = prompts_for(model, ours["float32"], np.random.default_rng(seed))
    bench = Bench(folder)

    samplers = [("greedy", GREEDY, 2), ("top-k", TOP_K, 4), ("top-p", TOP_P, 4)]
    for kind, dtype in ENGINE_DTYPES.items():
        theirs = Transformers(folder, kind)
        for name, params, divisor in samplers:
            count = num_correct // divisor
            num_baseline = BASELINE_OUTPUTS if kind == "int4" else 0
            rows = theirs.generated(list(islice(source, count + num_baseline)), params, seed)
            label = f"transformers {kind}, {name}"
            bench.count_false_alarms(label, dtype, rows[:count], rows[count:])
    for dtype, llm in ours.items():
        for name, params, divisor in [("greedy", GREEDY, 1), ("sampled", TOP_K, 2)]:
            prompts = list(islice(source, (num_faulty or num_correct // 4) // divisor))
            with engine_of(llm).padded():
                clean = generated(llm, prompts, params, seed)
                correct = bench.count_false_alarms(f"mtp-jax {dtype}, {name}", dtype, clean, [])
                for fault in FAULTS if num_faulty else ():
                    rows = corrupted(llm, fault, prompts, params, seed)
                    bench.count_caught(f"{fault}, {name}", dtype, rows, clean, correct)


if __name__ == "__main__":
    main(*sys.argv[1:])
