"""How right `inflight bench` is against a mock with known timing, and the rate that it offers from one core.

python -m benchmarks.bench_accuracy
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL

import uvloop

from tests.bench.load.mock import Mock

TTFT_MS, TPOT_MS = 200, 20
KINDS = {
    "plain": {},
    "a role chunk first": {"role_first": True},
    "4 tokens a chunk": {"per_chunk": 4},
    "4 tokens a chunk, no usage": {"per_chunk": 4, "usage": False},
}


async def bench(mock: Mock, flags: str) -> dict:
    """The client has the first core, and the mock the last."""
    await mock.start()
    cores = sorted(os.sched_getaffinity(os.getppid()))
    os.sched_setaffinity(0, cores[:1])
    with tempfile.TemporaryDirectory() as folder:
        command = "-m", "inflight", "bench", "--url", mock.url, "--out", folder, *flags.split()
        client = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=DEVNULL, stderr=DEVNULL)
        os.sched_setaffinity(0, cores[-1:])
        await client.wait()
        await mock.runner.cleanup()
        return json.loads(Path(folder, "summary.json").read_text())


async def main() -> None:
    for name, behaviour in KINDS.items():
        mock = Mock(ttft=TTFT_MS / 1000, tpot=TPOT_MS / 1000, **behaviour)
        for run in (await bench(mock, "--request-rate 20 --requests 40 --output-tokens 33"))["runs"]:
            ttft, tpot = run["ttft_ms"]["mean"] / TTFT_MS - 1, run["tpot_ms"]["mean"] / TPOT_MS - 1
            print(f"{name}: TTFT {ttft:+.1%}, TPOT {tpot:+.1%}")
    for rate in (1000, 2000):
        mock = Mock(ttft=0.05, tpot=0.005)
        run = await bench(mock, f"--request-rate {rate} --requests {5 * rate} --output-tokens 8")
        print(
            f"{rate} a second: {run['completed']} answered at {run['requests_per_s']:.0f} a second, sent "
            f"{run['mean_split_ms']['client']:.2f} ms late on average, TTFT P50 {run['ttft_ms']['p50']:.1f} ms for 50"
        )


if __name__ == "__main__":
    uvloop.run(main())
