"""Train the demo checkpoint: `python checkpoints/demo/recipe.py WORK_FOLDER`.

Run it again with the same folder to resume. The checkpoint is left in WORK_FOLDER/demo.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from corpus import conversations
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from mtp_jax.checkpoint.save import save_weights
from mtp_jax.config import ModelConfig, parse_config
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Model, Weights, initial_weights
from mtp_jax.training.backbone_loss import Metrics, backbone_loss
from mtp_jax.training.head_loss import HeadLoss, Packed
from mtp_jax.training.trainer import Stage, train

HERE = Path(__file__).parent
SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
ROWS = 8
LENGTH = 512


def head_loss(model: Model, tokens: jax.Array) -> tuple[jax.Array, Metrics]:
    positions = jnp.arange(len(tokens))
    hidden = model.hidden(tokens, ForwardContext(positions))
    row = Packed(tokens, positions, emitted=jnp.ones(len(tokens), bool), hidden=hidden)
    return HeadLoss(variation=0)(model, row)


STAGES = {
    "backbone": Stage(backbone_loss, lambda path: not path.startswith("mtp."), 900, 4e-3),
    "head": Stage(head_loss, lambda path: path.startswith("mtp."), 350, 4e-3),
}


def as_chat(held_out: bool) -> list[str]:
    turns = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    return [turns.format(*pair) for pair in conversations(held_out)]


def train_tokenizer(texts: list[str], size: int) -> Tokenizer:
    """Byte-level BPE. A line break is a token of its own, so a prompt ends where training's did."""
    tokenizer = Tokenizer(models.BPE())
    words = Regex(r"\n|[^\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+| +(?!\S)|\s")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    plain = (text.replace("<|im_start|>", "").replace("<|im_end|>", "") for text in texts)
    tokenizer.train_from_iterator(plain, trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """The token ids of each text that fits in a row."""
    chats = [tokenizer.encode(text).ids for text in texts]
    return [ids for ids in chats if len(ids) <= LENGTH]


def pack(chats: list[list[int]], rows: int, seed: int) -> np.ndarray:
    """Rows of shuffled chats. Each row starts with a whole chat and cuts its last one short."""
    rng = np.random.default_rng(seed)
    packed = []
    row = []
    while len(packed) < rows:
        for index in rng.permutation(len(chats)):
            row += chats[index]
            if len(row) >= LENGTH:
                packed.append(row[:LENGTH])
                row = []
    return np.array(packed[:rows], np.int32)


def reporter(name: str) -> Callable[[int, dict[str, float]], None]:
    start = time.monotonic()

    def report(step: int, metrics: dict[str, float]) -> None:
        figures = " ".join(f"{key}={value:.3f}" for key, value in metrics.items())
        print(f"{name} step {step} {time.monotonic() - start:.0f}s {figures}", flush=True)

    return report


def trained(
    config: ModelConfig,
    weights: Weights,
    tokenizer: Tokenizer,
    stages: dict[str, Stage],
    work: Path,
) -> Weights:
    seen, unseen = (encode(tokenizer, as_chat(held_out)) for held_out in (False, True))
    for name, chats in (("training", seen), ("held out", unseen)):
        print(f"{name}: {len(chats)} chats, {sum(map(len, chats))} tokens", flush=True)
    held_out = pack(unseen, 32, seed=0)
    for seed, (name, stage) in enumerate(stages.items()):
        batches = pack(seen, (stage.steps + 1) * ROWS, seed).reshape(-1, ROWS, LENGTH)
        weights = train(
            config, weights, stage, batches.__getitem__, held_out, work / name, reporter(name)
        )
    return weights


def main(work: Path) -> None:
    out = work / "demo"
    out.mkdir(parents=True, exist_ok=True)
    for name in SETTINGS:
        shutil.copy(HERE / name, out)
    config = parse_config(json.loads((out / "config.json").read_text()))
    if not (out / "tokenizer.json").exists():
        texts = as_chat(held_out=False)
        train_tokenizer(texts, config.vocab_size).save(str(out / "tokenizer.json"), pretty=False)
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    weights = trained(config, initial_weights(config, seed=0), tokenizer, STAGES, work)
    save_weights(out, config, weights)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
