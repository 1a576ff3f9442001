"""How often `verify` accuses honest engines, and how often it catches planted faults.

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

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "checkpoints" / "demo")]

from corpus import conversations
from faults import FAULTS, corrupted, first_change, generated
from honest import Transformers
from tiny import CONFIGS, write_checkpoint

from mtp_jax import LLM, SamplingParams
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.oracle.case import Case
from mtp_jax.oracle.oracle import Oracle

GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
WIDE = replace(GREEDY, temperature=1, top_k=20)
NUCLEUS = replace(GREEDY, temperature=0.6, top_p=0.95)
# By model: outputs for each honest engine, and greedy outputs for each fault.
SIZES = {"dense": (256, 48), "MoE": (256, 0), "demo": (64, 32)}
CLAIMS = {"float32": "float32", "bfloat16": "bfloat16", "fp8": "fp8", "int4": "bfloat16"}
PROMPT = 65  # One block to come from the cache, and a token.
Cases = dict[bool, list[Case]]  # By whether they have their log-probabilities.
EVIDENCE = {True: "with log-probabilities", False: "tokens alone"}


def checkpoint(model: str, work: Path) -> Path:
    """The random ones have four layers, of which the last has attention."""
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    dense = CONFIGS["qwen3_5"] | {"text_config": CONFIGS["qwen3_5"]["text_config"] | layers}
    configs = {"dense": dense, "MoE": CONFIGS["qwen3_next"] | layers}
    return demo_folder() if model == "demo" else write_checkpoint(work, configs[model])


def prompts_for(model: str, llm: LLM, rng: np.random.Generator) -> Iterator[list[int]]:
    """Random tokens; or for the demo the end of some held-out turns, closing with a question."""
    pairs = conversations(held_out=True) if model == "demo" else []
    while not pairs:
        yield rng.integers(256, size=PROMPT).tolist()
    while True:
        texts = [text for index in rng.integers(len(pairs), size=6) for text in pairs[index]][:-1]
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        yield llm.chat_prompt(turns, limit=10**5)["prompt_token_ids"][-PROMPT:]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.oracles = {x: Oracle({"model": folder}, x, {}) for x in set(CLAIMS.values())}

    def cases(self, claim: str, rows: list[dict]) -> Cases:
        oracle = self.oracles[claim]
        cases = oracle.cases(oracle.reader.outputs(("", row) for row in rows)[0])
        return {
            True: cases,
            False: [replace(x, output=replace(x.output, logprobs=None)) for x in cases],
        }

    def honest(self, engine: str, claim: str, rows: list[dict], baseline: list[dict]) -> Cases:
        """An alarm counts whether the output was judged alone or among the others."""
        judge = self.oracles[claim].ruling_on
        calibration = self.cases(claim, baseline)
        for scored, cases in (both := self.cases(claim, rows)).items():
            together = judge([x.output for x in cases], cases, calibration[scored])
            alone = [judge([x.output], [x], calibration[scored]).rulings[0] for x in cases]
            alarms = sum(
                "corrupted" in (a.verdict, b.verdict)
                for a, b in zip(together.rulings, alone, strict=True)
            )
            verdicts = dict(Counter(x.verdict for x in together.rulings))
            print(
                f"honest, {engine}, {EVIDENCE[scored]}: {alarms} false alarms in {len(rows)}; "
                f"{verdicts}; together {together.verdict}",
                flush=True,
            )
        return both

    def faulty(
        self, name: str, claim: str, rows: list[dict], clean: list[dict], sound: Cases
    ) -> None:
        """Of the outputs that a fault changed, judged among as many sound ones: those caught."""
        for scored, cases in self.cases(claim, rows).items():
            every = cases + sound[scored]
            rulings = self.oracles[claim].ruling_on([x.output for x in every], every, []).rulings
            changes = [first_change(a, b, scored) for a, b in zip(rows, clean, strict=True)]
            changed = [(x, at) for x, at in zip(rulings, changes, strict=False) if at is not None]
            delays = [x.finding.at - at for x, at in changed if x.verdict == "corrupted"]
            print(
                f"{name}, {claim}, {EVIDENCE[scored]}: caught {len(delays)} of {len(changed)}; "
                f"tokens late: {sorted(Counter(delays).items())}",
                flush=True,
            )


def main(model: str, share: str = "1", seed: str = "2") -> None:
    with tempfile.TemporaryDirectory() as work:
        measure(model, checkpoint(model, Path(work)), float(share), int(seed))


def measure(model: str, folder: Path, share: float, seed: int) -> None:
    honest, faulty = (4 * round(share * size / 4) for size in SIZES[model])
    options = {"num_speculative_tokens": 2, "max_model_len": 256}
    ours = {x: LLM(folder, dtype=x, **options) for x in ("float32", "bfloat16")}
    source = prompts_for(model, ours["float32"], np.random.default_rng(seed))
    bench = Bench(folder)

    for kind, claim in CLAIMS.items():
        theirs = Transformers(folder, kind)
        for name, params, part in [
            ("greedy", GREEDY, 2),
            ("top-k", WIDE, 4),
            ("top-p", NUCLEUS, 4),
        ]:
            count = honest // part
            spare = 12 * (kind == "int4")
            rows = theirs.generated(list(islice(source, count + spare)), params, seed)
            bench.honest(f"transformers {kind}, {name}", claim, rows[:count], rows[count:])
    for dtype, llm in ours.items():
        for name, params, part in [("greedy", GREEDY, 1), ("sampled", WIDE, 2)]:
            prompts = list(islice(source, (faulty or honest // 4) // part))
            with llm._engine.runner.padded():
                clean = generated(llm, prompts, params, seed)
                sound = bench.honest(f"mtp-jax {dtype}, {name}", dtype, clean, [])
                for fault in FAULTS if faulty else ():
                    rows = corrupted(llm, fault, prompts, params, seed)
                    bench.faulty(f"{fault}, {name}", dtype, rows, clean, sound)


if __name__ == "__main__":
    main(*sys.argv[1:])
