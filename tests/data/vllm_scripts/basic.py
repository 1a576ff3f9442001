from vllm import LLM, SamplingParams

llm = LLM(
    model="Qwen/Qwen3.5-0.8B", trust_remote_code=True, enforce_eager=True, seed=0, dtype="auto"
)
params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=8)
for output in llm.generate(["def close(self):", "import os"], params):
    print(repr(output.prompt), repr(output.outputs[0].text))
