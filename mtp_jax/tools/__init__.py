"""The commands that measure and check the engine. No tool imports another."""
