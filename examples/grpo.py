"""GRPO with speculative rollouts: teach a model to write a function that returns its argument.

python examples/grpo.py --train-head
python examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --rate 1e-3
"""

import argparse
import ast
import random
from typing import Any

import jax
import numpy as np
import optax

from mtp_jax import LLM, Policy, SamplingParams

PROMPTS, GROUP = 4, 8
VERBS = [
    "get",
    "read",
    "parse",
    "find",
    "load",
    "check",
    "make",
    "copy",
    "format",
    "clean",
    "split",
    "count",
]
NOUNS = [
    "name",
    "path",
    "value",
    "data",
    "text",
    "key",
    "line",
    "item",
    "node",
    "size",
    "file",
    "index",
]


def reward(source: str, argument: str) -> float:
    """Half for valid Python, and half if its last statement returns something of the argument."""
    try:
        last = ast.parse(source).body[0].body[-1]  # type: ignore[attr-defined]
    except (SyntaxError, ValueError):
        return 0
    names = {node.id for node in ast.walk(last) if isinstance(node, ast.Name)}
    return 0.5 + 0.5 * (isinstance(last, ast.Return) and argument in names)


def roll_out(llm: LLM, tasks: list[tuple[str, str]], seed: int) -> tuple[Any, np.ndarray]:
    prompts = [f"def {verb}_{noun}({noun}):\n" for verb, noun in tasks]
    sampling = [
        SamplingParams(n=GROUP, max_tokens=32, stop="\n\n", seed=1000 * seed + index, logprobs=0)
        for index in range(len(tasks))
    ]
    results = llm.generate(prompts, sampling, use_tqdm=False)
    groups = zip(prompts, tasks, results, strict=True)
    rewards = [[reward(p + x.text, noun) for x in r.outputs] for p, (_, noun), r in groups]
    return [(r.prompt_token_ids, x) for r in results for x in r.outputs], np.array(rewards)


def report(when: str, llm: LLM, tasks: list[tuple[str, str]]) -> None:
    before, (_, rewards), after = llm.stats(), roll_out(llm, tasks, seed=0), llm.stats()
    accepted = sum(after.accepted_by_position) - sum(before.accepted_by_position)
    share = accepted / max(after.draft_tokens - before.draft_tokens, 1)
    print(f"{when}: held-out reward {rewards.mean():.2f}, drafts accepted {share:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model with GRPO.")
    parser.add_argument("--model", help="Default: the demo.")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--train-head", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args()
    tasks = [(verb, noun) for verb in VERBS for noun in NOUNS]
    random.seed(0)
    random.shuffle(tasks)
    held_out, tasks = tasks[:24], tasks[24:]
    llm = LLM(options.model, max_model_len=128, num_speculative_tokens=None if options.model else 3)
    policy = Policy(llm, lora_rank=options.lora_rank, train_head=options.train_head)
    optimiser = optax.adam(options.rate)

    def loss(params: Any, batch: Any, advantages: Any) -> Any:
        logprobs, _, head_loss = policy.evaluate(params, batch, head_loss=options.train_head)
        gain = (advantages[:, None] * logprobs * batch.mask).sum() / batch.mask.sum()
        return -gain + (head_loss if options.train_head else 0), logprobs

    @jax.jit
    def step(params: Any, moments: Any, batch: Any, advantages: Any) -> Any:
        gradients, logprobs = jax.grad(loss, has_aux=True)(params, batch, advantages)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, logprobs

    params, moments = policy.params, optimiser.init(policy.params)
    llm.update_weights(policy.weights(params))
    report("Before", llm, held_out)
    for number in range(1, options.steps + 1):
        rows, rewards = roll_out(llm, random.sample(tasks, PROMPTS), number)
        batch = policy.batch([ids + x.token_ids for ids, x in rows], [len(ids) for ids, _ in rows])
        centred = rewards - rewards.mean(1, keepdims=True)
        advantages = centred / (rewards.std(1, keepdims=True) + 1e-6)
        params, moments, logprobs = step(params, moments, batch, advantages.ravel())
        sampled = [x.logprobs[at][t].logprob for _, x in rows for at, t in enumerate(x.token_ids)]
        differ = (np.asarray(logprobs)[batch.mask] != sampled).sum()
        print(f"Step {number}: reward {rewards.mean():.2f}, {differ} log-probabilities differ")
        llm.update_weights(policy.weights(params))
    report("After", llm, held_out)


if __name__ == "__main__":
    main()
