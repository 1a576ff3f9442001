"""Measures how much acceptance is lost by drafting from a reduced vocabulary, on the demo at k = 3.

The demo knows only English, so a logit bias makes it answer questions in other scripts with those
scripts' bytes. The first 97 token ids are special tokens or printable ASCII, so a draft vocabulary
of that size has no token of those scripts.
"""

import random
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "checkpoints" / "demo"))

from corpus import conversations

from mtp_jax import LLM, CompletionOutput, SamplingParams
from mtp_jax.llm import engine_of

VOCAB_SIZE = 2048
OTHER_SCRIPTS = [
    "返回文件的第一行并去掉行尾的换行符",
    "关闭连接并释放它占用的所有资源",
    "Вернуть копию словаря без указанных ключей",
    "Прочитать все данные из сокета",
    "ファイルの最初の行を改行なしで返す",
    "Κλείσε τη σύνδεση και ελευθέρωσε τους πόρους",
]


def answer(llm: LLM, questions: list[str], bias: dict[int, float] | None) -> list[CompletionOutput]:
    common = SamplingParams(
        temperature=0.6, top_k=20, top_p=0.95, logit_bias=bias, max_tokens=128, trace=True
    )
    params = [replace(common, seed=seed) for seed in range(len(questions))]
    chats = [[{"role": "user", "content": question}] for question in questions]
    with engine_of(llm).padded():
        return [result.outputs[0] for result in llm.chat(chats, params)]


def main() -> None:
    held_out = sorted({question for question, _ in conversations(held_out=True)})
    english = random.Random(0).sample(held_out, 128)
    for size in (0, 1536, 1024, 97):  # 0 drafts from the whole vocabulary.
        config = {"num_speculative_tokens": 3, "draft_vocab_size": size}
        llm = LLM(speculative_config=config, max_model_len=1024)
        non_ascii = {token for token in range(VOCAB_SIZE) if not llm.token_bytes(token).isascii()}
        for name, questions, bias in [
            ("English", english, None),
            ("other scripts", OTHER_SCRIPTS * 6, dict.fromkeys(non_ascii, 12.0)),
        ]:
            outputs = answer(llm, questions, bias)
            tokens = [token for output in outputs for token in output.token_ids]
            steps = sum(len(output.steps or ()) for output in outputs)
            tokens_per_step = (len(tokens) - len(outputs)) / steps
            outside = sum(token >= (size or VOCAB_SIZE) for token in tokens) / len(tokens)
            foreign = sum(token in non_ascii for token in tokens) / len(tokens)
            print(
                f"{size or 'all'}, {name}: {tokens_per_step:.3f} tokens a step; {outside:.0%} of "
                f"tokens are outside the draft vocabulary, and {foreign:.0%} are not ASCII",
                flush=True,
            )


if __name__ == "__main__":
    main()
