"""Judges `inflight tune`: runs its choice, the defaults and a grid of settings for real, on one loaded engine.

inflight tune --config LOAD.yaml --out tuned.yaml
python benchmarks/tune_grid.py LOAD.yaml tuned.yaml --policy balanced fcfs --max-num-tokens 64 512
"""

import argparse
import itertools
from collections import Counter

import uvloop

from inflight.bench.load.engine_target import EngineTarget
from inflight.bench.load.generator import measure
from inflight.bench.load.plan import plan_loads
from inflight.bench.reports.metrics import Run
from inflight.bench.simulation.tuning import Candidate
from inflight.cli.tune import TuneSettings
from inflight.engine.async_engine import AsyncEngine


async def main(load_file: str, tuned_file: str, rounds: int, grid: dict) -> None:
    settings, tuned = TuneSettings.of({"config": load_file}), TuneSettings.of({"config": tuned_file})
    (load,) = plan_loads(settings)
    async with AsyncEngine(settings) as engine:
        target, in_force = EngineTarget(engine), await engine.reconfigure({})
        defaults = Candidate(*(in_force[name] for name in Candidate._fields))
        chosen = Candidate(*(getattr(tuned, name) for name in Candidate._fields))
        points = itertools.product(*(grid[name] or [getattr(defaults, name)] for name in Candidate._fields))
        await measure(target, load, settings, Run(label="warm-up"))
        goodputs = Counter()
        for point in [*dict.fromkeys([defaults, chosen, *map(Candidate._make, points)])] * rounds:
            await engine.reconfigure(point._asdict())
            run = Run(label="", target_ttft_ms=settings.target_ttft_ms, target_tpot_ms=settings.target_tpot_ms)
            await measure(target, load, settings, run)
            goodputs[point] += run.summary["goodput_per_s"] / rounds
            print(*point, f"goodput {run.summary['goodput_per_s']:.2f}", flush=True)
    print(f"defaults {goodputs[defaults]:.2f}, tuned {goodputs[chosen]:.2f}, best {max(goodputs.values()):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("load_file")
    parser.add_argument("tuned_file")
    parser.add_argument("--rounds", type=int, default=1, help="times to run each, since short runs are noisy")
    for name, kind in Candidate.__annotations__.items():
        parser.add_argument("--" + name.replace("_", "-"), nargs="+", type=kind)
    arguments = vars(parser.parse_args())
    uvloop.run(main(arguments.pop("load_file"), arguments.pop("tuned_file"), arguments.pop("rounds"), arguments))
