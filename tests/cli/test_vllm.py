"""A pasted vLLM command line starts, or says all that is in its way."""

from pathlib import Path

import pytest

from inflight.cli import serve
from inflight.cli.vllm import ROWS
from inflight.errors import InflightError
from tests.server.support import COMPLETIONS, Server


class Started(Exception):
    pass


@pytest.fixture
def settings_of(inflight, monkeypatch):
    def bind(settings):
        raise Started(settings)

    def run(line):
        result = inflight("serve " + line)
        assert isinstance(result.exception, Started), result.exception
        return result.exception.args[0]

    monkeypatch.setattr(serve, "bind", bind)
    return run


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model M -tp 2 -dp=3 --dtype half", "M --tp-size 2 --replicas 3 --dtype float16"),
        ("M --max-model-len 8k --max_num_batched_tokens=2K", "M --max-seq-len 8000 --max-num-tokens 2048"),
        ("M --max-model-len 32.3k -q fp8", "M --max-seq-len 32300 --quantization fp8"),
        ("M --max-model-len -1 -pp 1 --seed 3 -cc.mode=3 --enforce-eager", "M"),
        ("--enable-prefix-caching M --tool-call-parser hermes", "M"),
        (
            "M --api-key a b --served-model-name c d",
            "--api-key a --api-key b --served-model-name c --served-model-name d M",
        ),
        ("--served-model-name c d --model M -O3", "M --served-model-name c --served-model-name d"),
        ("""M -sc '{"model": "D", "num_speculative_tokens": 5}'""", "M --speculate D"),
        ("""M -sc '{"method": "eagle3", "model": "D"}'""", "M --speculate D"),
        ("""M -sc '{"method": "qwen3_next_mtp"}'""", "M --speculate mtp"),
        (
            """M --enable-lora --lora-modules a=b '{"name": "c", "path": "d"}' --max-lora-rank 64 --max-loras 2""",
            "M --lora a=b --lora c=d --max-loras 2",
        ),
        ("M --model-impl vllm", "M --model-impl native"),
        ("--api-key -a M", "--api-key=-a -- M"),
        ("M --no-enable-prefix-caching --load-format dummy", "M --no-prefix-cache --random-weights"),
        ("""M --allowed-origins '["a", "b"]'""", "M --allowed-origin a --allowed-origin b"),
        ("""M --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""", "M --speculate ngram"),
    ],
)
def test_a_flag_becomes_its_equivalent(settings_of, theirs, ours):
    assert settings_of(theirs) == settings_of(ours) and settings_of(theirs).model == "M"


def test_all_that_cannot_be_followed_is_named_in_one_message_with_what_to_do(inflight):
    error = inflight(
        "serve M -pp 2 --enable-eplb --hf-token secret --seed 1 --max-batch-siz 2 --task classify"
    ).exception
    assert isinstance(error, InflightError) and "secret" not in str(error)
    lines = dict(line.strip().split(": ", 1) for line in str(error).splitlines()[1:])
    assert list(lines) == ["-pp", "--enable-eplb", "--hf-token", "--max-batch-siz", "--task"]
    assert "--tp-size" in lines["-pp"] and "--max-batch-size" in lines["--max-batch-siz"]


@pytest.mark.parametrize(
    "config", ['{"method": "eagle", "model": "ngram"}', '{"model": "D", "revision": "a"}', '{"model": 1}', "{", "[]"]
)
def test_a_drafter_that_is_not_here_is_refused(inflight, config):
    assert "-sc: Give --speculate" in str(inflight(f"serve M -sc '{config}'").exception)


def test_a_pasted_line_serves_and_tells_of_each_flag_that_does_nothing(tiny_model):
    idle = ["--enable-prefix-caching", "--disable-log-stats", "--trust-remote-code", "--enable-auto-tool-choice"]
    line = "-tp 1 --dtype float --max-model-len 0.4k --gpu-memory-utilization 0.9 --api-key a b --backend reference"
    with Server(tiny_model, *line.split(), *idle, key="b") as server:
        assert server.post(COMPLETIONS, prompt=[5], max_tokens=1000, ignore_eos=True)["usage"]["total_tokens"] == 400
        assert all(f"{flag} is accepted" in server.log() for flag in [*idle, "--gpu-memory-utilization"])


def test_the_manual_shows_the_table():
    page = (Path(__file__).parents[2] / "docs/coming-from.md").read_text()
    outcomes = {None: "Refused", "": "Not needed"}
    rows = [
        f"| {', '.join(f'`{flag}`' for flag in row.flags.split())} | {outcomes.get(row.to, 'Mapped')} | {row.advice} |"
        for row in ROWS
    ]
    assert "\n".join(rows) in page, "docs/coming-from.md should have:\n" + "\n".join(rows)
