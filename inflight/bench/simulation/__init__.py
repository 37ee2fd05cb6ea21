"""The real scheduler on a cost model, and the search for good settings that uses it."""
