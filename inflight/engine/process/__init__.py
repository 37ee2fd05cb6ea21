"""The engine's own process, and the messages to and from it."""
