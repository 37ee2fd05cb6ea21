"""Drafts from a sequence's own text: what followed the last time that it ended as it does now."""

from array import array

import numpy as np
from torch import Tensor

from inflight.engine.drafters.interface import Drafter, Proposal, Workspace
from inflight.scheduler.step import Step

LENGTHS = (8, 4, 3)  # of a match; a longer one wins
REACH = 16384  # tokens searched, so that the cost does not grow with the sequence


def continuation(tokens: "array[int]", count: int) -> list[int]:
    """`count` tokens, or none if there is no match."""
    recent, width = tokens[-REACH:], tokens.itemsize
    text = recent.tobytes()
    for length in LENGTHS:
        ending = text[-length * width :]
        found = text.rfind(ending, 0, -width)
        while found > 0 and found % width:  # the bytes matched across token boundaries
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            start = found // width + length
            # A match close to the end is a loop, which goes round again.
            return (recent[start : start + count].tolist() * count)[:count]
    return []


class NgramDrafter(Drafter):
    """The search runs on the host, so that a step without a match verifies nothing.

    The host lacks the tokens of a step in flight. So it guesses those too, and the device skips as many as there were.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._device, self._texts = workspace.device, workspace.texts

    def propose(self, step: Step, rejected: Tensor | None) -> Proposal | None:
        counts, guesses, places, seats = {}, list[int](), list[int](), []
        for entry, count in step.drafts.items():
            text = self._texts[step.seats[entry]]
            in_flight = step.positions[entry] + 1 - len(text)
            if guess := continuation(text, in_flight + count):
                counts[entry] = count
                guesses += guess
                places += range(len(guesses) - count, len(guesses))
                seats += [step.seats[entry]] * count
        if not counts:
            return None
        tokens, wanted, owners = self._device.upload(*(np.array(each, np.int32) for each in (guesses, places, seats)))
        return Proposal(counts, tokens[wanted if rejected is None else wanted - rejected[owners]])
