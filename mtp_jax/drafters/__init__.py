"""The `Drafter` interface, and the drafters that come with the engine."""
