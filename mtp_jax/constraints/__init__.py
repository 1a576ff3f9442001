"""Which tokens may come next: structured output, the thinking budget and bad words.

The mask at a position depends only on the tokens before it. A draft that the mask forbids can never
equal the target model's sample, so speculation needs no rule of its own to keep the promise.

    constraint.py     follows one sequence, and gives the mask at each position
    rules.py          what a request's parameters ask for, compiled once for all of its samples
    reasoning.py      knows whether a sequence is still inside `<think>`
    vocabulary.py     the tokenizer as llguidance sees it, and the compiled grammars
    trial.py          tries each new grammar in another process, which it may crash or hang
    grammars.py       writes the grammar for a `StructuredOutputsParams`
    tool_grammar.py   writes the part of it for tool calls, with `xml_arguments.py`
    schemas.py        rewrites JSON schemas

llguidance is imported at first use, so that the engine runs without it.
"""
