"""Saves a llama.cpp server's replies to the requests that the tests check.

Usage: python tests/data/replies/collect.py URL [THE SERVER'S QUANTISATION]
"""

import json
import sys
from pathlib import Path

import httpx

PROMPT = "<|im_start|>user\nWrite close.<|im_end|>\n<|im_start|>assistant\n"
QUESTION = [{"role": "user", "content": "Write close."}]
NATIVE = {"prompt": PROMPT, "n_predict": 48, "n_probs": 1, "seed": 1}
OPENAI = {"max_tokens": 48, "seed": 1}
PENALTIES = {"repeat_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.3}
REQUESTS = {
    "banned end tokens": ("/completion", NATIVE | {"temperature": 0, "ignore_eos": True}),
    "temperature last": ("/completion", NATIVE | {"temperature": 0.5, "min_p": 0.15, "seed": 4}),
    "penalties": ("/completion", NATIVE | PENALTIES | {"temperature": 0, "repeat_last_n": 16}),
    "biases": ("/completion", NATIVE | {"temperature": 0, "logit_bias": [[201, False], [9, 3]]}),
    "completions": ("/v1/completions", OPENAI | {"prompt": PROMPT, "logprobs": 1}),
    "chat": ("/v1/chat/completions", OPENAI | {"messages": QUESTION, "logprobs": True}),
}


def from_quantised(url, file):
    asked = OPENAI | {"temperature": 0, "logprobs": 1, "ignore_eos": True}
    words = "close", "read", "get", "run", "open", "sort"
    bodies = [asked | {"prompt": PROMPT.replace("close", word)} for word in words]
    with httpx.Client(base_url=url, trust_env=False) as client, file.open("w") as stream:
        for body in bodies:
            reply = client.post("/v1/completions", json=body).json() | {"model": "demo"}
            print(json.dumps({"request": body, "response": reply}), file=stream)


def main(url, quantisation=None):
    folder = Path(__file__).parent
    if quantisation:
        from_quantised(url, folder / f"llama.cpp-{quantisation}.jsonl")
        return
    with httpx.Client(base_url=url, trust_env=False) as client:
        records = [
            {"id": name, "request": body, "response": client.post(route, json=body).json()}
            for name, (route, body) in REQUESTS.items()
        ]
        streams = [
            client.post("/completion", json=NATIVE | {"n_predict": count, "stream": True}).text
            for count in (3, 5)
        ]
    (folder / "llama.cpp.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    (folder / "llama.cpp.sse").write_text("".join(streams))


if __name__ == "__main__":
    main(*sys.argv[1:])
