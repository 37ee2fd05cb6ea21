"""`inflight bench` against a mock. Times have only lower bounds here; benchmarks/bench_accuracy.py has the rest."""

import asyncio
import csv
import json
import signal
import subprocess
import sys
import threading

import pytest
import yaml
from typer.testing import CliRunner

from inflight.bench.load.generator import Failure
from inflight.bench.load.http_target import _Stream
from inflight.bench.reports.metrics import Outcome
from inflight.cli.main import app
from tests.bench.load.mock import Mock
from tests.server.support import wait_for


@pytest.fixture
def serve():
    loop, mocks = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def start(**behaviour):
        mocks.append(asyncio.run_coroutine_threadsafe(Mock(**behaviour).start(), loop).result())
        return mocks[-1]

    yield start
    for mock in mocks:
        asyncio.run_coroutine_threadsafe(mock.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def bench(*flags):
    no_warmup = () if "--warmup" in flags else ("--warmup", "0")
    return CliRunner().invoke(app, ["bench", *no_warmup, *map(str, flags)])


def summary_of(folder, *flags):
    result = bench("--out", folder / "out", *flags)
    assert result.exit_code == 0, result.exception
    return json.loads((folder / "out/summary.json").read_text())


def workload(folder, *rows):
    (folder / "load.jsonl").write_text(
        "\n".join(json.dumps({"prompt_tokens": 9, "output_tokens": 2} | r) for r in rows)
    )
    return folder / "load.jsonl"


def event(text=None, reason=None, **more):
    return (
        b"data: %b\r\n\r\n"
        % json.dumps({"choices": [{"delta": {"content": text}, "finish_reason": reason}]} | more).encode()
    )


@pytest.mark.parametrize("usage", [{"usage": {"completion_tokens": 9}}, {}])
def test_a_role_chunk_is_no_token_and_a_chunk_may_hold_several(usage):
    stream = _Stream(outcome := Outcome(id="A", arrival=10, asked_tokens=9))
    first = event("é")
    arrivals = [
        (10.01, b": hello\n\n" + event("") + first[:30]),
        (10.2, first[30:]),
        (10.4, event("a b c d")),
        (10.6, event("e f g h", "length")),
        (10.9, event(choices=[], timings={"prompt_ms": 1}, **usage) + b"data: [DONE]"),
    ]
    for time, data in arrivals:
        stream.feed(data, time)
    assert stream.end() == "éa b c de f g h"
    assert (outcome.ttft_ms, outcome.tpot_ms, outcome.latency_ms) == pytest.approx((200, 50, 600))


def test_an_aborted_answer_has_failed():
    with pytest.raises(Failure, match="abort"):
        _Stream(Outcome(id="A", arrival=0)).feed(event("a", "abort"), 1)


def test_failed_and_cut_streams_never_count_and_users_text_stays_text(serve, tmp_path):
    faults = dict(enumerate([500, 429, "reset", "end", "done", "error", "garbage", "empty"], 3))
    mock = serve(faults=faults, max_model_len=100, ttft=0.01, tpot=0.05)
    rows = [{"id": f"=<b>${fault}$", "output_tokens": tokens} for tokens, fault in faults.items()]
    path = workload(tmp_path, {}, {"prompt_tokens": 99}, *rows)
    result = bench(path, "--url", mock.url, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    kinds = ["too_long", "http_500", "http_429", "stream_error", "malformed", "empty"]
    assert (summary["completed"], summary["failures"]) == (1, dict.fromkeys(kinds, 1) | {"cut": 3})
    assert summary["latency_ms"]["p50"] == summary["latency_ms"]["max"] >= 55
    assert "needs 101 tokens, and the context holds 100" in result.stdout and "\x1b" not in result.stdout
    table = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    assert (table[2]["id"], table[2]["latency_ms"]) == ("'=<b>$500$", "")
    assert table[2]["request_id"] in mock.request_ids
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and "=&lt;b&gt;$500$ (http_500)</text>" in page


@pytest.mark.parametrize(("share", "exit_code"), [(None, 1), (0.6, 1), (0.5, 0)])
def test_a_failed_request_fails_the_command_unless_a_share_allows_it(serve, tmp_path, share, exit_code):
    flags = ("--min-within-targets", share) if share else ()
    result = bench(workload(tmp_path, {}, {"output_tokens": 3}), "--url", serve(faults={3: 500}).url, "--json", *flags)
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (exit_code, not exit_code)


def test_a_stream_that_stalls_times_out(serve, tmp_path):
    result = bench("--url", serve(faults={2: "hang"}).url, "--output-tokens", 2, "--requests", 1, "--timeout", 1)
    assert result.exit_code == 1 and "1 of 1 requests failed as timeout" in result.stdout


def test_an_open_loop_counts_from_the_planned_time(serve, tmp_path):
    flags = "--request-rate", "inf", "--concurrency", 1, "--requests", 5, "--output-tokens", 1
    summary = summary_of(tmp_path, "--url", serve(ttft=0.05).url, *flags)
    assert summary["ttft_ms"]["max"] >= 245 and summary["mean_split_ms"]["client"] >= 98
    assert "waited in the client for --concurrency" in " ".join(summary["diagnosis"])


@pytest.mark.parametrize(
    "row", [{}, {"prompt": "Same text"}, {"prompt": [5] * 9}, {"messages": [{"role": "user", "content": "Same"}]}]
)
def test_a_sweeps_later_points_send_other_prompts(serve, tmp_path, row):
    mock = serve()
    assert bench(workload(tmp_path, row), "--url", mock.url, "--concurrency", "1,2", "--warmup", 1).exit_code == 0
    prompts = [body.get("prompt") or body["messages"][0]["content"] for body in mock.bodies[1:]]
    assert len({str(it[:4] if isinstance(it, list) else it.split()[:4]) for it in prompts}) == len(prompts) == 3


def test_prompts_have_their_length_with_the_template_and_the_key_is_kept_out_of_the_files(serve, tmp_path):
    mock = serve(key="hush-hush")
    refusal = str(bench("--url", mock.url).exception)
    assert "Give its key with --api-key" in refusal and "\x1b" not in refusal
    flags = "--api-key", "hush-hush", "--concurrency", "1,4", "--requests", 4, "--input-tokens", 40
    summary = summary_of(
        tmp_path, "--url", mock.url + "/v1/", *flags, "--extra-body", '{"ignore_eos": null, "seed": 3}'
    )
    assert [(run["mean_input_tokens"], run["mean_output_tokens"]) for run in summary["runs"]] == [(40, 128)] * 2
    assert mock.bodies[-1]["seed"] == 3 and "ignore_eos" not in mock.bodies[-1]
    record = yaml.safe_load((tmp_path / "out/record.yaml").read_text())
    assert record["workload"]["concurrency"] == [1, 4] and record["hardware"]["cores"] and len(record["results"]) == 2
    assert not any("hush" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_later_turn_carries_the_servers_own_answer(serve, route):
    mock = serve()
    bench("--url", f"{mock.url}/v1/{route}", "--turns", 2, "--requests", 2, "--output-tokens", 2)
    first, second = (body.get("prompt") or body["messages"] for body in mock.bodies[1:])
    answer = " la la" if route == "completions" else [{"role": "assistant", "content": " la la"}]
    assert second[: len(first + answer)] == first + answer != second


def test_a_foreign_servers_seats_are_told_from_its_streams(serve):
    flags = "--concurrency", 24, "--requests", 24, "--output-tokens", 3
    assert (
        "max_batch_size (vLLM's --max-num-seqs) probably binds"
        in bench("--url", serve(seats=2, tpot=0.02).url, *flags).stdout
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_measured_and_needs_no_torch(serve, tmp_path, number):
    mock, path = serve(faults={3: "hang"}), workload(tmp_path, {}, {}, {"output_tokens": 3}, {})
    flags = [path, "--url", mock.url, "--concurrency", "1,2", "--warmup", "0", "--out", tmp_path]
    with (tmp_path / "imports").open("w") as imports:
        process = subprocess.Popen(
            [sys.executable, "-X", "importtime", "-m", "inflight", "bench", *flags], stderr=imports
        )
    wait_for(lambda: len(mock.bodies) == 4)
    process.send_signal(number)
    assert process.wait(60) == 130
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["completed"], summary["failures"]) == (2, {"interrupted": 1})
    imported = (tmp_path / "imports").read_text()
    assert "aiohttp" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give --url for a server, or --model"),
        (("--url", "{url}", "--policy", "fair"), "--policy cannot change a server"),
        (("--url", "{url}", "--extra-body", "[1]"), "--extra-body must be a JSON object"),
        (("--url", "{url}/nothing"), "Check --url"),
        (("--url", "{url}", "--out", __file__), "Cannot write to"),
    ],
)
def test_a_mistake_is_named_before_any_load_is_sent(serve, flags, message):
    mock = serve()
    assert message in str(bench(*(flag.format(url=mock.url) for flag in flags)).exception)
    assert not mock.bodies


def test_an_engine_in_process_reports_its_cache_and_a_later_point_starts_cold(tiny_model, tmp_path):
    load = "--concurrency", "1,1", "--requests", 2, "--turns", 2, "--input-tokens", 30, "--output-tokens", 5
    runs = summary_of(tmp_path, "--model", tiny_model, "--step-time", 0, "--block-size", 16, *load)["runs"]
    # The second turn has 30 + 5 + 30 tokens, and finds two blocks of the first.
    assert [(run["mean_input_tokens"], run["cached_share"]) for run in runs] == [(47.5, 32 / 95)] * 2
