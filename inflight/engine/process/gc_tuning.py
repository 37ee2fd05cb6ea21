"""Keeps the garbage collector out of the way of tokens."""

import gc


def tune_gc() -> None:
    """For a process that only serves, once it has loaded."""
    gc.freeze()  # or each full collection would walk every library
    gc.set_threshold(50_000)  # above what a step allocates, which would otherwise age and be walked again
