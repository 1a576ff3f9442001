"""The jitted programs, prefill and decode, and the state that they keep on the device."""
