from pydantic import BaseModel
from vllm import LLM, SamplingParams, StructuredOutputsParams


class Review(BaseModel, extra="forbid"):  # Or the demo may add keys until it runs out of tokens.
    approved: bool


llm = LLM(
    "Qwen/Qwen3.5-0.8B",
    speculative_config={"method": "qwen3_next_mtp", "num_speculative_tokens": 2},
)
form = StructuredOutputsParams(json=Review.model_json_schema())
params = SamplingParams(structured_outputs=form, max_tokens=200, seed=0)
(output,) = llm.generate("Review:", params)
print(Review.model_validate_json(output.outputs[0].text))
