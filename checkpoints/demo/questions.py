"""Print questions as JSON Lines: `python checkpoints/demo/questions.py seen|unseen COUNT`."""

import json
import random
import sys

from corpus import conversations


def main(split: str, count: str) -> None:
    seen = {question for question, _ in conversations(held_out=False)}
    unseen = {question for question, _ in conversations(held_out=True)}
    questions = sorted({"seen": seen, "unseen": unseen - seen}[split])
    for question in random.Random(0).sample(questions, int(count)):
        category = "signature" if question.startswith("def ") else "description"
        print(json.dumps({"category": category, "turns": [question]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
