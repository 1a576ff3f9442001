"""Has a chat model write users' questions, so that a drafter can be trained with no data set.

Usage: python examples/write_questions.py MODEL COUNT > questions.jsonl

The model is shown the start of a user's turn and continues it, as in Magpie (arXiv 2406.08464).
"""

import json
import sys
from itertools import cycle, islice

from mtp_jax import LLM, SamplingParams

# Left to itself, a model keeps to a few kinds of question.
OPENINGS = (
    *("What is", "What are", "What", "How do", "How can I", "How does", "Why", "Who", "Which"),
    *("Can you", "Explain", "Describe", "Tell me about", "Give me", "List", "Compare", "Suggest"),
    *("Write a short", "Write a", "Write an email", "Write a Python function", "Create a"),
    *("I need", "I'm", "My", "If", "A", "Solve", "Rewrite", "Summarize"),
)


def main(model: str, count: int) -> None:
    llm = LLM(model, max_num_seqs=64, max_model_len=512, num_speculative_tokens=0)
    openings = list(islice(cycle(OPENINGS), count))
    chats = [[{"role": "user", "content": opening}] for opening in openings]
    params = [SamplingParams(top_p=0.95, max_tokens=48, stop="\n", seed=at) for at in range(count)]
    results = llm.chat(chats, params, add_generation_prompt=False, continue_final_message=True)
    texts = (start + x.outputs[0].text for start, x in zip(openings, results, strict=True))
    for text in dict.fromkeys(texts):
        print(json.dumps({"prompt": text.strip()}))


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdecimal():
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]))
