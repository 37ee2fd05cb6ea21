"""Drafters guess the tokens that a step then verifies. `--speculate` chooses one."""
