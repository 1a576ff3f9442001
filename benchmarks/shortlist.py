"""What drafting from a shortlist costs in real acceptance, on the demo with three drafts.

It knows only English, so a bias makes it answer questions in other scripts with their bytes.
The first 97 ids are special or printable ASCII, so that list has no token of those scripts.
"""

import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "checkpoints" / "demo"))

from corpus import conversations

from mtp_jax import LLM, SamplingParams

OTHER = [
    "返回文件的第一行并去掉行尾的换行符",
    "关闭连接并释放它占用的所有资源",
    "Вернуть копию словаря без указанных ключей",
    "Прочитать все данные из сокета",
    "ファイルの最初の行を改行なしで返す",
    "Κλείσε τη σύνδεση και ελευθέρωσε τους πόρους",
]


def main() -> None:
    english = random.Random(0).sample(sorted({x for x, _ in conversations(held_out=True)}), 128)
    for size in (0, 1536, 1024, 97):
        config = {"num_speculative_tokens": 3, "draft_vocab_size": size}
        llm = LLM(speculative_config=config, max_model_len=1024)
        foreign = [x for x in range(2048) if not llm.token_bytes(x).isascii()]
        for name, questions, bias in [
            ("English", english, None),
            ("other scripts", OTHER * 6, dict.fromkeys(foreign, 12.0)),
        ]:
            sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "logit_bias": bias}
            params = [
                SamplingParams(seed=at, max_tokens=128, trace=True, **sampling)
                for at in range(len(questions))
            ]
            with llm._engine.runner.padded():
                results = llm.chat([[{"role": "user", "content": x}] for x in questions], params)
            outs = [result.outputs[0] for result in results]
            tokens = [token for out in outs for token in out.token_ids]
            pace = (len(tokens) - len(outs)) / sum(len(out.steps) for out in outs)
            beyond = sum(token >= (size or 2048) for token in tokens) / len(tokens)
            print(
                f"{size or 'all'}, {name}: {pace:.3f} tokens a step; {beyond:.0%} of tokens beyond "
                f"it, {sum(map(set(foreign).__contains__, tokens)) / len(tokens):.0%} not ASCII",
                flush=True,
            )


if __name__ == "__main__":
    main()
