"""The oracle: it judges whether another engine's outputs are corrupted.

docs/detection.md explains the method. The data flows through these modules, in this order:

    records, replies    turn files and saved API replies into rows, which are plain dicts
    reading             checks each row against the checkpoint, and makes an `Output` of it, using
                        the engine's `conventions`, its `parameters` and its `request_fields`
    rescoring           runs each output through our prefill, exactly and with simulated rounding
    evidence            reduces the logits to a few statistics for each token
    scored_output       adds how far the engine's own log-probabilities are from ours
    tolerance           decides how large a difference rounding can explain
    findings, endings   test the tokens, their distribution and the way that the output ends
    pooled_margins      tests the margins of all outputs together
    judge               gives a verdict on each output and on the whole
    unnamed_engine      tries other engines' conventions on outputs that have failed
    diagnosis           looks for the cause of a failure
    misconfiguration    recognises failures that come from a wrong model or wrong parameters
    report, summary     write the verdicts as JSON and as sentences; `page` writes HTML

`Oracle` holds the checkpoint and runs those stages, and `verification.verify` is the entry point.

A token's *margin* is how far the float32 logits would have to move for the sampler to allow that
token, or to give the log-probability that the engine reported. It is 0 where the engine agrees.
"""
