"""Checks the reproducibility promise.

The same requests must give the same tokens and log-probabilities, bit for bit, with every number of
drafts, at every padded batch size, and with or without hits in the prefix cache. In each of those
programs, `rereading` also checks that prefill gives an answer the bits that decode gave it.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from mtp_jax.checkpoint.folder import demo_folder, read_json
from mtp_jax.drafters.auto import Drafts
from mtp_jax.drafters.drafting import HEAD
from mtp_jax.engine.memory.capacity import blocks_per_step, buckets
from mtp_jax.engine.options import Options
from mtp_jax.engine.outputs import CompletionOutput, RequestOutput
from mtp_jax.limits import BLOCK, MAX_DRAFTS, pages_for
from mtp_jax.llm import LLM, engine_of
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.doctor import rereading
from mtp_jax.tools.doctor.result import Result, ok_or_failed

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
_PROMPT_LENGTHS = (70, 5, 129, 1, 64, 33, 17, 100, 250, 2, 63, 65, 9, 120, 48, 190)
# This bias leaves three likely tokens, so that even a random MTP head has drafts accepted.
_FEW_TOKENS = dict.fromkeys(range(10, 13), 30.0)
_SAMPLING_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0, "logit_bias": _FEW_TOKENS, "frequency_penalty": 0.5},
    {"temperature": 3, "logit_bias": _FEW_TOKENS, "top_k": 3},
    {"top_p": 0.95, "repetition_penalty": 1.2},
]


@dataclass(frozen=True)
class Variant:
    """The programs of one run: a decode of `rows` with `k` drafts, and a prefill of `blocks`."""

    k: int
    rows: int
    blocks: int

    def __str__(self) -> str:
        return f"k = {self.k}, batches of {self.rows}, prefills of {self.blocks * BLOCK} tokens"


REFERENCE = Variant(k=0, rows=1, blocks=1)
"""Each request alone and with no drafts. Every other variant is compared with this one."""


@dataclass(frozen=True)
class Outputs:
    """What one variant generated, as a digest per request that a worker can send to its parent."""

    model: str
    variant: Variant
    cold: list[str]  # With an empty prefix cache.
    warm: list[str]  # The same requests again, which now hit the prefix cache.
    accepted: int  # Drafts that the cold run accepted.
    error: str | None
    # For each way of reading the cold run's answers again, whether each request kept its bits.
    reread: dict[str, list[bool]] = field(default_factory=dict)


def variants(options: Options, gpu: bool) -> list[Variant]:
    """Return the fewest variants that run every decode and prefill program of such an engine."""
    ks = sorted({0, *HEAD.choices(_head_drafts(options))})
    decodes = list(product(ks, buckets(options.max_num_seqs)))
    prefills = buckets(blocks_per_step(options, gpu))
    count = max(len(decodes), len(prefills))
    pairs = islice(zip(cycle(decodes), cycle(prefills)), count)
    return [Variant(k, rows, blocks) for (k, rows), blocks in pairs]


def _head_drafts(options: Options) -> Drafts:
    """The built-in model drafts with its MTP head, which makes fewer than a block drafter may."""
    return min(options.drafts, MAX_DRAFTS) if isinstance(options.drafts, int) else options.drafts


def built_in_config() -> dict[str, Any]:
    """Return the config of the random model that a GPU is checked with. A CPU uses the demo."""
    return read_json(demo_folder() / "config.json") | _REAL_WIDTHS


def built_in_options(options: Options, gpu: bool) -> dict[str, Any]:
    """Return arguments for `LLM` that give the user's program shapes, with a small KV pool."""
    blocks = blocks_per_step(options, gpu)
    pages = len(_PROMPT_LENGTHS) * pages_for(_CONTEXT + MAX_DRAFTS)
    return {
        "dtype": options.dtype,
        "kv_cache_dtype": options.kv_cache_dtype,
        "tensor_parallel_size": options.tensor_parallel_size,
        "num_speculative_tokens": _head_drafts(options),
        "max_num_seqs": options.max_num_seqs,
        "max_num_batched_tokens": blocks * BLOCK,
        "max_model_len": _CONTEXT,
        "num_gpu_blocks_override": max(pages, blocks),
        "prefix_cache_memory_bytes": 128 << 20,
        "load_format": "dummy" if gpu else "auto",
    }


def run_built_in(
    engine_options: dict[str, Any], model_name: str, variant: Variant
) -> Iterator[Outputs]:
    """Run one variant on the built-in model. This is a task for a worker process."""
    engine_options = engine_options | {"max_num_batched_tokens": variant.blocks * BLOCK}
    if engine_options["load_format"] == "dummy":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(built_in_config()))
            llm = LLM(folder, **engine_options)
    else:
        llm = LLM(**engine_options)
    with closing(llm):
        yield run_variant(llm, model_name, variant)


def check_loaded_model(llm: LLM, model_name: str) -> Iterator[Result]:
    """Compare each k at the largest batch size with each request alone and with no drafts.

    A user's model may be slow to compile, so this runs fewer programs than the built-in check.
    """
    engine = engine_of(llm)
    reference = replace(REFERENCE, blocks=engine.capacity.blocks_per_step)
    ks = engine.setup.drafting.choices(engine.k)
    batched = [replace(reference, k=k, rows=engine.capacity.slots) for k in ks]
    outputs = (run_variant(llm, model_name, variant) for variant in [reference, *batched])
    return compare_outputs(outputs, reference)


def run_variant(llm: LLM, model_name: str, variant: Variant) -> Outputs:
    """Run the requests in batches of `variant.rows`: cold, with cache hits, and read again."""
    engine = engine_of(llm)
    prompts, params = _requests(engine.frontend.vocab_size, llm.max_model_len)
    batches = [slice(start, start + variant.rows) for start in range(0, len(prompts), variant.rows)]

    def generate_all() -> list[RequestOutput]:
        results = []
        for batch in batches:
            results += llm.generate(prompts[batch], params[batch], use_tqdm=False)
        return results

    llm.reset_prefix_cache()
    with engine.overriding(k=variant.k), engine.padded(variant.rows, variant.blocks):
        results = generate_all()
        cold = [result.outputs[0] for result in results]
        warm = [result.outputs[0] for result in generate_all()]
        error = next((output.error for output in cold + warm if output.error), None)
        reread = {} if error else rereading.compare(llm, results, params, batches)
    return Outputs(
        model=model_name,
        variant=variant,
        cold=[_digest(output) for output in cold],
        warm=[_digest(output) for output in warm],
        accepted=sum(step.accepted for output in cold for step in output.steps or ()),
        error=error,
        reread=reread,
    )


def compare_outputs(
    messages: Iterable[Any], reference_variant: Variant = REFERENCE
) -> Iterator[Result]:
    """Turn each `Outputs` among `messages` into a result, and pass other messages through.

    Workers finish in any order, so outputs wait here until the reference's have arrived.
    """
    waiting: list[Outputs] = []
    reference = None
    for message in messages:
        if not isinstance(message, Outputs):
            yield message
            continue
        waiting.append(message)
        if reference is None and message.variant == reference_variant:
            reference = message
        while reference and waiting:
            yield _compare(waiting.pop(0), reference)
    # If the reference crashed, the other variants can still be compared with each other.
    for outputs in waiting:
        yield _compare(outputs, waiting[0])


def _compare(outputs: Outputs, reference: Outputs) -> Result:
    subject = f"{outputs.model}: {outputs.variant}"
    if outputs.error:
        return Result("promise", subject, "FAILED", outputs.error)
    digests = zip(reference.cold, outputs.cold, outputs.warm, strict=True)
    identical = sum(expected == cold == warm for expected, cold, warm in digests)
    total = len(outputs.cold)
    detail = f"{identical} of {total} requests are bit-identical "
    if outputs is reference:
        detail += "with a cold and a warm prefix cache"
    else:
        detail += f"to k = {reference.variant.k} in batches of {reference.variant.rows}"
    if outputs.variant.k:
        detail += f", with {outputs.accepted} drafts accepted"
    for way, alike in outputs.reread.items():
        detail += f"; {sum(alike)} of {len(alike)} {way}"
    passed = identical == total and all(map(all, outputs.reread.values()))
    return ok_or_failed("promise", subject, passed, detail, identical=identical)


def _requests(vocab_size: int, max_model_len: int) -> tuple[list[Any], list[SamplingParams]]:
    """Return random prompts of varied lengths, and greedy and sampled parameters for them."""
    rng = np.random.default_rng(0)
    common = SamplingParams(max_tokens=24, logprobs=5, ignore_eos=True, trace=True)
    prompts = []
    params = []
    for index, length in enumerate(_PROMPT_LENGTHS):
        token_ids = rng.integers(vocab_size, size=min(length, max_model_len // 2))
        prompts.append({"prompt_token_ids": token_ids.tolist()})
        sampling = _SAMPLING_SETTINGS[index % len(_SAMPLING_SETTINGS)]
        params.append(replace(common, seed=index, **sampling))
    return prompts, params


def _digest(output: CompletionOutput) -> str:
    """Hash the tokens and log-probabilities. The `repr` of a float keeps all of its bits."""
    return hashlib.sha256(repr((output.token_ids, output.logprobs)).encode()).hexdigest()
