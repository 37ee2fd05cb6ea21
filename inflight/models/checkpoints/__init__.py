"""A model's files, and their formats."""
