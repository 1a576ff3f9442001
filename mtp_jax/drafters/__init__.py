"""The `Drafter` interface, and the two drafters that come with the engine."""
