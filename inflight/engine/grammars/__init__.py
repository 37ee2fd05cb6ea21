"""Structured output: from a schema or a pattern to the tokens that a sequence may take next."""
