"""Text in and out: templates, tokens, detokenizing and stops."""
