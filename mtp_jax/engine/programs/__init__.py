"""The jitted programs, and the state that they keep on the device.

`prefill.py` and `decode.py` are the two programs, and `jitted.py` compiles them. Both run the model
through the context from `forward.py`, which is made of the backend (`backend.py`) and the mixers
(`mixers.py`). The mixers read and write the state (`state.py`) through a `Cache` (`cache.py`).
"""
