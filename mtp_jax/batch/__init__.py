"""Offline generation: answers a file of prompts, and can resume after a kill at any moment.

    run.py       the entry point, which joins the parts below
    job.py       the options of a batch, and which of them decide its output
    worker.py    one engine and what feeds it; cluster.py runs several on Ray
    tasks.py     keeps the engine full, and returns the rows' answers in order
    answers.py   answers an ordinary row; the worker itself answers one in OpenAI's format
    output.py    appends to the output, with journal.py as its write-ahead log

`mtp_jax.records` reads the input.
"""
