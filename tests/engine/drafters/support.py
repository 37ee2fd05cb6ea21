"""Serving with a drafter that runs a model, and noting each draft's logits."""

import random
from typing import NamedTuple

import torch

from inflight.engine.drafters import passes
from inflight.engine.loop import Loop
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.speculation import DraftPlanner
from tests.scheduler.harness import drain, tokens_of


class Guess(NamedTuple):
    id: str
    text: list  # up to the last token before the drafts
    drafts: list
    logits: torch.Tensor  # [drafts, the drafter's vocabulary]


def draft_at_random(monkeypatch):
    """Whatever steps cost, and with gaps, so that each run takes the same paths."""
    rng = random.Random(0)

    def choose(self, generating, work, budget):
        counts = {entry: min(rng.randint(-1, 3), budget // len(generating)) for entry in range(len(generating))}
        return {entry: count for entry, count in counts.items() if count > 0}

    monkeypatch.setattr(DraftPlanner, "choose", choose)
    monkeypatch.setattr(passes, "LEAST_CONFIDENCE", 0)


def waves(prefix, count=4, outputs=14):
    """One request, then several with its prefix. Every other one samples, and so rejects even a perfect drafter."""
    requests = [
        Request(
            id=str(at),
            prompt=[*prefix, *[20 + at] * (at + 1)],
            max_tokens=outputs,
            seed=at,
            params=SamplingParams(temperature=at % 2 * 0.6, frequency_penalty=at // 3 * 0.5),
        )
        for at in range(count)
    ]
    return requests[:1], requests[1:]


def serve(runner, settings, load):
    """Each request's tokens, and the statistics."""
    loop, updates = Loop(settings, runner), []
    for wave in load:
        for request in wave:
            loop.add(request)
        updates += drain(loop)
    assert not any(update.error for update in updates)
    return {each.id: tokens_of(updates, each.id) for wave in load for each in wave}, loop.stats()


def note_guesses(runner):
    """A list that fills as the runner drafts."""
    speculation, guesses, rounds, proposals = runner._speculation, [], [], []
    drafter, sample = speculation.drafter, runner.sample
    choose, propose = drafter._choose, drafter.propose
    drafter._choose = lambda hidden: (rounds.append(drafter._logits(hidden).clone()), choose(hidden))[1]
    drafter.propose = lambda *arguments: (proposals.append(propose(*arguments)), proposals[-1])[1]

    def noting(step, masks):
        """Only now does the host know each text."""
        if proposals and (proposal := proposals.pop()):
            counts = proposal.counts
            order = sorted(counts, key=lambda entry: -counts[entry])
            for (entry, count), drafts in zip(counts.items(), proposal.tokens.split([*counts.values()]), strict=True):
                logits = torch.stack([each[order.index(entry)] for each in rounds[:count]])
                guesses.append(
                    Guess(step.ids[entry], [*speculation._texts[step.seats[entry]]], drafts.tolist(), logits)
                )
        rounds.clear()
        sample(step, masks)

    runner.sample = noting
    return guesses
