"""Schedules as short strings, and a runner that keeps a real table of blocks."""

import json
import re
import zlib
from dataclasses import replace

from inflight.bench.simulation.simulator import simulate
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.cost.model import AMPLE, CostSettings
from inflight.engine.cost.runner import VirtualClock
from inflight.engine.loop import Loop
from inflight.scheduler.request import Logprob
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.step import StepResult

USUAL = {
    "policy": "guaranteed-no-evict",
    "chunking": "off",
    "prefix_cache": False,
    "max_num_tokens": 64,
    "max_batch_size": 8,
    "block_size": 4,
}


def rows_of(requests, **fields):
    """From "A(6,2) B(4,1)@1". `fields` maps an id to more of its row's fields."""
    return [
        {"id": id, "prompt_tokens": int(prompt), "output_tokens": int(output), "arrival": float(arrival or 0)}
        | fields.get(id, {})
        for id, prompt, output, arrival in re.findall(r"(\w+)\((\d+),(\d+)\)(?:@([\d.]+))?", requests)
    ]


def steps_in(log):
    return [line for line in map(json.loads, log.read_text().splitlines()) if "step" in line]


def spell(steps):
    return " / ".join(
        " ".join(
            [*s["generation"], *(f"{id}:{n}" for id, n in s["context"].items()), *(f"-{id}" for id in s["paused"])]
        )
        for s in steps
    )


def run_rows(folder, rows, profile=None, **settings):
    """The logged steps, and the outcomes by id."""
    log = folder / "steps.jsonl"
    rows = sorted((WorkloadRow(**row) for row in rows), key=lambda row: row.arrival)
    profile = profile or CostSettings(step_time=1).cost_profile()
    run = simulate(rows, SchedulingSettings(**USUAL | settings, step_log=log), profile)
    return steps_in(log), {each.id: each for each in run.outcomes}


def next_token(tokens):
    """A toy model. Mostly it repeats itself, so that drafts are sometimes right, and it depends on every token."""
    digest = zlib.crc32(bytes(tokens))
    return tokens[-3] if len(tokens) > 3 and digest % 5 else digest % 12


def guess(tokens, most):
    """A toy drafter, which sometimes has fewer drafts than it may."""
    return (tokens[-3:] * most)[: most - (len(tokens) % 7 == 0)]


def answer(request):
    """What the toy model says to a request on its own."""
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def prompt_logprob(tokens):
    return Logprob(-zlib.crc32(bytes(tokens)), ())


class ToyRunner:
    """Stores tokens in blocks as a model stores K and V, and notes any slip in the tables as a fault."""

    def __init__(self, limits, depth, clock):
        self.limits = self.ceiling = limits
        self.depth, self.clock = depth, clock
        self.steps, self.faults = [], []
        self.rejected = {}  # by seat: the drafts planned for the step in flight that came to nothing
        self.states, self.copies = {}, {}  # by seat: the tokens that its state sums up, and the copies to write
        self.cells, self.seats, self.writing, self.results = {}, {}, {}, {}

    def launch(self, step):
        self.steps.append(step)
        windows = self.limits.windows
        for start in step.starts:
            self.check(0 <= start.seat < self.limits.max_batch_size, "a seat out of range")
            known = [*start.request.prompt, *start.output]
            self.seats[start.seat] = {"request": start.request, "known": known, "tables": [{} for _ in windows]}
            self.copies[start.seat] = []
        self.copies |= {seat: list(copies) for seat, copies in step.copies.items()}
        for index, first, blocks in step.new_blocks:
            seat, group = divmod(index, len(windows))
            table = self.seats[seat]["tables"][group]
            self.check(first == max(table, default=-1) + 1 or (windows[group] and not table), "a gap in a block table")
            self.check(all(0 <= block < self.limits.blocks * len(windows) for block in blocks), "a block out of range")
            table.update(enumerate(blocks, first))
        self.writing[step.number] = {}
        self.results[step.number] = StepResult([], {}, {}, {}, drafts={})
        for entry, seat in enumerate(step.seats):
            self.check(self.seats[seat]["request"].id == step.ids[entry], "another's seat")
            if entry < step.generating:
                bound = len(self.seats[seat]["known"]) - 1 + self.rejected.get(seat, 0)
                self.check(step.positions[entry] == bound, "a cursor that is not the upper bound")

    def sample(self, step, masks):
        """The forward pass runs here, since only now is the last token of each sequence certain."""
        result, size = self.results[step.number], self.limits.block_size
        for start in step.starts:
            pieces = [self.cells[block, offset] for block in start.state for offset in range(size)]
            self.states[start.seat] = pieces[0][1] if pieces else []
            whole = [(at // size, self.states[start.seat]) for at in range(-(-self.limits.state_tokens // size) * size)]
            self.check(pieces in ([], whole), "a torn copy of a state")
        for entry, (seat, position, count) in enumerate(zip(step.seats, step.positions, step.counts, strict=True)):
            request, known, tables = self.seats[seat].values()
            if request.whole:
                self.check((position, count, any(tables)) == (0, len(known), False), "a whole input was cut")
                result.vectors[entry] = [sum(known)]
                continue
            drafts = guess(known, step.drafts[entry]) if entry in step.drafts else []
            if entry < step.generating:
                position, count = len(known) - 1, 1 + len(drafts)
            if drafts:
                result.drafts[entry] = len(drafts)
            self.check(count == len(fed := (known + drafts)[position : position + count]), "unknown tokens")
            seen = (known + drafts)[: position + count]
            if self.limits.state_tokens:
                self.recur(step, seat, seen[: len(seen) - len(drafts)], position, entry < step.generating)
            for group, (table, window) in enumerate(zip(tables, self.limits.windows, strict=True)):
                for at, token in enumerate(fed, position):
                    self.cells[table[at // size], at % size] = group, seen[:at], token
                    writer = self.writing[step.number].setdefault(table[at // size], request.id)
                    self.check(writer == request.id, "two writers")
                for at in range(max(0, position + 1 - window) if window else 0, position + count):
                    self.check(
                        self.cells[table[at // size], at % size] == (group, seen[:at], seen[at]), "a wrong block"
                    )
            if request.params.prompt_logprobs is not None and entry >= step.generating:
                result.prompt_logprobs[entry] = [prompt_logprob(seen[: at + 1]) for at in range(position, len(seen))]
            if entry in step.sampled:
                first = len(seen) - len(drafts)
                tokens = [next_token(seen[:first])]
                while len(tokens) <= len(drafts) and tokens[-1] == drafts[len(tokens) - 1]:
                    tokens.append(next_token(seen[: first + len(tokens)]))
                known += tokens
                self.rejected[seat] = step.drafts.get(entry, 0) + 1 - len(tokens)
                result.tokens.append(tokens)
                if request.params.logprobs is not None:
                    result.logprobs[entry] = [Logprob(-token, ()) for token in tokens]

    def recur(self, step, seat, sure, position, generating):
        """A state takes in drafts a step later, once they are accepted."""
        state, self.states[seat] = self.states[seat], sure
        self.check(state == sure[: len(state) if generating else position], "a wrong state")
        for copy in (each for each in self.copies[seat] if len(state) < each.position <= len(sure)):
            for index, block in enumerate(copy.blocks):
                self.check(self.writing[step.number].setdefault(block, copy) is copy, "two writers")
                self.cells |= {(block, at): (index, sure[: copy.position]) for at in range(self.limits.block_size)}

    def collect(self, step):
        written, self.rejected = self.writing.pop(step.number), {}
        for later in self.steps[step.number :]:
            handed = {block for _, _, blocks in later.new_blocks for block in blocks}
            handed |= {block for copies in later.copies.values() for copy in copies for block in copy.blocks}
            self.check(not handed & written.keys(), "a block was handed out while a step in flight wrote it")
        self.clock.wait_until(self.clock.now() + 0.01 + 0.001 * sum(step.counts))
        return self.results.pop(step.number)

    def check(self, holds, fault):
        """The loop would turn an exception into failed requests."""
        if not holds:
            self.faults.append(fault)


def toy_loop(depth=1, grammars=None, windows=(0,), state_tokens=0, **settings):
    settings, clock = SchedulingSettings(**USUAL | settings), VirtualClock()
    limits = settings.limits(replace(AMPLE, windows=windows, state_tokens=state_tokens))
    return Loop(settings, ToyRunner(limits, depth, clock), grammars, now=clock.now)


def drain(loop):
    updates = []
    for _ in range(10_000):
        if not loop.has_work:
            return updates
        updates += loop.step()
    raise AssertionError("the work never ends")


def tokens_of(updates, id):
    return [token for update in updates if update.id == id for token in update.tokens]
