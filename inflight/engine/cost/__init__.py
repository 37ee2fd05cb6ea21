"""The cost model: its formula, its runner and its fit."""
