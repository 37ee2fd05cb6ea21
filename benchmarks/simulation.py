"""How far to trust a search for capacity and a simulated cluster, and how long a large one takes.

python benchmarks/simulation.py capacity PORT     a capacity known in closed form, simulated and over HTTP
python benchmarks/simulation.py replicas PORT     2 and 4 replicas of a cost model on Ray, and simulated
python benchmarks/simulation.py hour [RATE]       an hour of traffic like Azure's conversations, on 64 replicas
"""

import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from inflight.engine.cost.model import AMPLE, Costs, Profile

INFLIGHT = [sys.executable, "-m", "inflight"]
LOADS = {
    "closed": "--concurrency {clients} --requests {requests} --input-tokens 64-512 --output-tokens 16-64",
    "open": "--request-rate {rate} --requests {requests} --input-tokens 64-512 --output-tokens 16-64",
    "turns": "--concurrency {seats} --requests {requests} --turns 4 --input-tokens 64-256 --output-tokens 16-48",
}


def summary(line: str) -> dict:
    return json.loads(subprocess.run([*INFLIGHT, *line.split(), "--json"], check=True, stdout=subprocess.PIPE).stdout)


@contextmanager
def serving(port: str, flags: str):
    with subprocess.Popen([*INFLIGHT, "serve", "--port", port, *flags.split()], stderr=subprocess.PIPE) as server:
        try:
            next(line for line in server.stderr if line.startswith(b"Serving"))
            yield f"--url http://127.0.0.1:{port} --endpoint completions"
        finally:
            server.terminate()
            server.communicate()


def capacity(folder: Path, port: str) -> None:
    """Four seats, each taken for five steps of 50 ms, serve 16 evenly spaced requests a second."""
    engine = "--step-time 0.05 --max-batch-size 4"
    search = "--find-capacity --burstiness 0 --input-tokens 8 --output-tokens 5 --target-ttft-ms 200"
    print("16 a second, simulated:", summary(f"simulate {engine} {search}")["capacity_per_s"])
    with serving(port, engine) as url:
        print("16 a second, over HTTP:", summary(f"bench {url} {search}")["capacity_per_s"])
    # M/D/1: a wait is at most one service time with probability (1 - load) * exp(load), which is 0.9 at 0.3917.
    queue = "--step-time 0.1 --max-batch-size 1 --input-tokens 1 --output-tokens 1 --target-ttft-ms 200 --policy fcfs"
    print("3.917 a second, Poisson:", summary(f"simulate {queue} --find-capacity")["capacity_per_s"])


def replicas(folder: Path, port: str) -> None:
    # A server ignores `request`, and takes what it takes: about 3 ms through Ray, by benchmarks/replicas.py.
    costs = Costs(step=0.02, token=2e-4, generation_read=1e-6, request=0.003)
    limits = replace(AMPLE, max_batch_size=8, max_num_tokens=512, max_seq_len=4096, kv_cache_tokens=65536)
    Profile(name="toy", source="computed", costs=costs, limits=limits).save(folder / "toy.json")
    for count in 2, 4:
        engine = f"--profile {folder / 'toy.json'} --replicas {count}"
        sizes = {"seats": 6 * count, "clients": 16 * count, "rate": 4 * count, "requests": 48 * count}
        with serving(port, engine) as url:
            for name, load in LOADS.items():
                real, simulated = (
                    summary(f"{it} {load.format(**sizes)}") for it in (f"bench {url}", f"simulate {engine}")
                )
                errors = {"throughput": simulated["output_tokens_per_s"] / real["output_tokens_per_s"]}
                errors |= {
                    key: simulated[key]["mean"] / real[key]["mean"] for key in ("ttft_ms", "tpot_ms", "latency_ms")
                }
                print(count, name, *(f"{key} {ratio - 1:+.1%}" for key, ratio in errors.items()), sep=", ", flush=True)


def hour(folder: Path, rate: str = "5.5") -> None:
    """Made up, with log-normal lengths whose means are about 1,150 and 210 tokens."""
    chance, now = random.Random(0), 0.0
    with (folder / "hour.jsonl").open("w") as file:
        while (now := now + chance.expovariate(float(rate))) < 3600:
            prompt, output = (math.ceil(chance.lognormvariate(*law)) for law in ((6.7, 0.85), (5.05, 0.8)))
            row = {"arrival": now, "prompt_tokens": prompt, "output_tokens": min(output, 1000), "max_tokens": 1000}
            print(json.dumps(row), file=file)
    start, run = time.monotonic(), summary(f"simulate {folder / 'hour.jsonl'} --replicas 64")
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{run['completed']:,} requests and {run['steps']:,} steps in {time.monotonic() - start:.0f} s,", end=" ")
    print(f"with {used.ru_utime + used.ru_stime:.0f} s of one core and {used.ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"capacity": capacity, "replicas": replicas, "hour": hour}[sys.argv[1]](Path(scratch), *sys.argv[2:])
