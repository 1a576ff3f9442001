"""The promise: the same requests must give the same bits under every k and every padded size."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from mtp_jax.checkpoint.folder import demo_folder, read_json
from mtp_jax.drafters.auto import choices
from mtp_jax.engine.memory.capacity import blocks_per_step, buckets
from mtp_jax.engine.options import Options
from mtp_jax.engine.outputs import CompletionOutput
from mtp_jax.limits import BLOCK, MAX_DRAFTS, pages_for
from mtp_jax.llm import LLM
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.doctor.result import Result, judged

# Two layers at Qwen3-Next-80B's widths, in FP8, with fewer experts.
_REAL_WIDTHS = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 32,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_CONTEXT = 512
_LENGTHS = 70, 5, 129, 1, 64, 33, 17, 100, 250, 2, 63, 65, 9, 120, 48, 190
_FEW_TOKENS = dict.fromkeys(range(10, 13), 30.0)  # Even a random head then guesses some right.
_STYLES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0, "logit_bias": _FEW_TOKENS, "frequency_penalty": 0.5},
    {"temperature": 3, "logit_bias": _FEW_TOKENS, "top_k": 3},
    {"top_p": 0.95, "repetition_penalty": 1.2},
]


@dataclass(frozen=True)
class Variant:
    """One decode program and one prefill program."""

    k: int
    rows: int
    blocks: int

    def __str__(self) -> str:
        return f"k = {self.k}, batches of {self.rows}, prefills of {self.blocks * BLOCK} tokens"


PLAIN = Variant(k=0, rows=1, blocks=1)
"""Each request alone with no drafts, which is the reference."""


@dataclass(frozen=True)
class Outputs:
    """A digest of each request's tokens and log-probabilities, so that processes can compare."""

    model: str
    variant: Variant
    cold: list[str]
    warm: list[str]  # From the prefix cache.
    accepted: int
    error: str | None


def variants(options: Options, gpu: bool) -> list[Variant]:
    """Every decode program of an engine with those options, and every prefill among them."""
    decodes = list(product(sorted({0, *choices(options.drafts)}), buckets(options.max_num_seqs)))
    prefills = buckets(blocks_per_step(options, gpu))
    pairs = islice(zip(cycle(decodes), cycle(prefills)), max(len(decodes), len(prefills)))
    return [Variant(k, rows, blocks) for (k, rows), blocks in pairs]


def built_in_config() -> dict[str, Any]:
    """Of the random model that a GPU is checked with. A CPU is checked with the demo."""
    return read_json(demo_folder() / "config.json") | _REAL_WIDTHS


def built_in_options(options: Options, gpu: bool) -> dict[str, Any]:
    """Those of the user's options that shape the programs, with a small pool."""
    blocks = blocks_per_step(options, gpu)
    return {
        "dtype": options.dtype,
        "tensor_parallel_size": options.tensor_parallel_size,
        "num_speculative_tokens": options.drafts,
        "max_num_seqs": options.max_num_seqs,
        "max_num_batched_tokens": blocks * BLOCK,
        "max_model_len": _CONTEXT,
        "num_gpu_blocks_override": max(len(_LENGTHS) * pages_for(_CONTEXT + MAX_DRAFTS), blocks),
        "prefix_cache_memory_bytes": 128 << 20,
        "load_format": "dummy" if gpu else "auto",
    }


def run_built_in(settings: dict[str, Any], name: str, variant: Variant) -> Iterator[Outputs]:
    settings = settings | {"max_num_batched_tokens": variant.blocks * BLOCK}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(built_in_config()))
        llm = LLM(folder if settings["load_format"] == "dummy" else None, **settings)
    with closing(llm):
        yield run_variant(llm, name, variant)


def run_loaded(llm: LLM, name: str) -> Iterator[Result]:
    """For a model that is slow to compile: alone with no drafts, then each k in the full batch."""
    capacity = llm._engine.runner.capacity
    plain = replace(PLAIN, blocks=capacity.blocks_per_step)
    batched = [replace(plain, k=k, rows=capacity.slots) for k in llm._engine.choices]
    return compared((run_variant(llm, name, variant) for variant in [plain, *batched]), plain)


def run_variant(llm: LLM, name: str, variant: Variant) -> Outputs:
    """The requests go in batches of the variant's rows, first cold and then warm."""
    engine = llm._engine
    prompts, params = _requests(engine.frontend.vocab_size, llm.max_model_len)

    def one_pass() -> list[CompletionOutput]:
        batches = (slice(at, at + variant.rows) for at in range(0, len(prompts), variant.rows))
        results = (llm.generate(prompts[some], params[some], use_tqdm=False) for some in batches)
        return [result.outputs[0] for batch in results for result in batch]

    llm.reset_prefix_cache()
    usual = engine.k
    engine.k = variant.k
    try:
        with engine.runner.padded(variant.rows, variant.blocks):
            cold = one_pass()
            warm = one_pass()
    finally:
        engine.k = usual
    return Outputs(
        model=name,
        variant=variant,
        cold=list(map(_digest, cold)),
        warm=list(map(_digest, warm)),
        accepted=sum(step.accepted for out in cold for step in out.steps or ()),
        error=next((out.error for out in cold + warm if out.error), None),
    )


def compared(messages: Iterable[Any], plain: Variant = PLAIN) -> Iterator[Result]:
    """Judges each `Outputs` as soon as those of `plain` are there, and passes the rest on."""
    waiting: list[Outputs] = []
    reference = None
    for message in messages:
        if not isinstance(message, Outputs):
            yield message
            continue
        waiting.append(message)
        if reference is None and message.variant == plain:
            reference = message
        while reference and waiting:
            yield _judged(waiting.pop(0), reference)
    # If the reference crashed, the others can still be held against each other.
    yield from (_judged(outputs, waiting[0]) for outputs in waiting)


def _judged(outputs: Outputs, reference: Outputs) -> Result:
    subject = f"{outputs.model}: {outputs.variant}"
    if outputs.error:
        return judged("promise", subject, False, outputs.error)
    triples = zip(reference.cold, outputs.cold, outputs.warm, strict=True)
    same = sum(right == cold == warm for right, cold, warm in triples)
    detail = f"{same} of {len(outputs.cold)} requests are bit-identical "
    if outputs is reference:
        detail += "cold and warm"
    else:
        detail += f"to k = {reference.variant.k} in batches of {reference.variant.rows}"
    if outputs.variant.k:
        detail += f", with {outputs.accepted} drafts accepted"
    return judged("promise", subject, same == len(outputs.cold), detail, identical=same)


def _requests(vocab: int, max_model_len: int) -> tuple[list[Any], list[SamplingParams]]:
    rng = np.random.default_rng(0)
    lengths = [min(length, max_model_len // 2) for length in _LENGTHS]
    prompts = [{"prompt_token_ids": rng.integers(vocab, size=n).tolist()} for n in lengths]
    usual = SamplingParams(max_tokens=24, logprobs=5, ignore_eos=True, trace=True)
    styles = islice(cycle(_STYLES), len(prompts))
    return prompts, [replace(usual, seed=seed, **style) for seed, style in enumerate(styles)]


def _digest(out: CompletionOutput) -> str:
    """A float's `repr` has all of its bits."""
    return hashlib.sha256(repr((out.token_ids, out.logprobs)).encode()).hexdigest()
