"""Every flag acts or is refused. Each line here names a model that is not there, or needs none, so nothing starts."""

from pathlib import Path

import pytest

from inflight.errors import InflightError

URL = "--url none://server"  # refused as an address, if a command gets that far
MODEL = "--model ./none"


def refusal(result):
    assert isinstance(result.exception, InflightError), result.exception
    return str(result.exception)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"bench {URL} --url none://other", "--url"),
        ("serve ./none --port 0 --max-batch-size 2 --max_num_seqs=4", "--max-batch-size"),
        ("chat ./none --prefix-cache --no-prefix-cache", "--prefix-cache"),
        ("simulate load.jsonl --policy fair --policy fcfs", "--policy"),
        (f"tune {MODEL} --config a.yaml --config b.yaml", "--config"),
        ("profile --out a.json --out b.json", "--out"),
        ("explain log --steps 1-2 --steps 4-5", "--steps"),
        ("check --only a --only b", "--only"),
    ],
)
def test_a_flag_with_one_value_cannot_be_given_twice(inflight, line, flag):
    assert f"{flag} is given more than once" in refusal(inflight(line))


def test_a_list_may_be_given_in_parts(inflight):
    assert inflight("simulate load.jsonl --preferred-batch-size 2 --preferred-batch-size 4").exit_code == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("simulate load.jsonl --model Qwen/Qwen3-8B", "--model only names the tokenizer"),
        ("simulate load.jsonl --revision v2", "--revision only names the tokenizer"),
        ("simulate capped.jsonl --max-tokens 9", "--max-tokens is for rows with no max_tokens"),
        ("simulate load.jsonl --policy fair,fair", "names fair twice"),
        ("simulate load.jsonl --profile ''", "--profile is empty"),
        ("simulate --timeout 5", "--timeout is for real runs"),
        ("simulate load.jsonl --concurrency 2 --keep-times", "--keep-times is for a file with times"),
        ("simulate --find-capacity", "--find-capacity needs --target-ttft-ms"),
        ("simulate --find-capacity --target-ttft-ms 9 --concurrency 2", "drop --concurrency"),
        ("simulate --min-within-targets 90", "must be a share like 0.9"),
        (f"bench {URL} --policy balanced", "--policy cannot change a server"),
        (f"bench {URL} --speedup 2", "--speedup is for a file"),
        (f"bench {URL} load.jsonl --speedup 2", "--speedup is for a file"),
        (f"bench {URL} --burstiness 1", "--burstiness needs"),
        (f"bench {URL} --nodes 2", "--nodes multiplies"),
        (f"bench {URL} --prefixes 2", "--prefixes needs"),
        (f"bench {URL} load.jsonl --turns 3", "--turns is for conversations"),
        (f"bench {URL} chat.jsonl --endpoint completions", "--endpoint cannot be followed"),
        (f"bench {URL} capped.jsonl --endpoint chat", "--endpoint cannot be followed"),
        (f"bench {URL} --concurrency 1,024", "no thousands separator"),
        (f"bench {URL} --request-rate 1,024", "no thousands separator"),
        (f"bench {MODEL} --endpoint chat", "--endpoint is for a server"),
        (f"bench {MODEL} --extra-body {{}}", "--extra-body is for a server"),
        (f"bench {MODEL} --api-key key", "--api-key is for a server"),
        (f"bench {MODEL} --chat-template t.jinja", "--chat-template is for a workload that has messages"),
        (f"bench {MODEL} --step-time 0 --quantization int8", "--quantization has no effect on a cost model"),
        ("serve ./none --port 0 --step-time 0 --tp-size 2", "--tp-size has no effect on a cost model"),
        ("tune --step-time 1 --search-seconds 0.1 --step-log log", "--step-log is for real runs"),
        (f"tune {MODEL} --burstiness 2", "--burstiness needs"),
        ("profile log --efficiency 0.5", "--efficiency is for --card"),
        (f"profile log {MODEL}", "--model is for --calibrate or --card"),
        (f"profile --card h100 {MODEL} --backend cpu", "--backend is for --calibrate"),
        ("explain log --request A --slowest 3", "--slowest and --request"),
        ("check --compile sm_90 --seconds 1 --dtype float16", "--dtype has no effect on --compile"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(inflight, line, words):
    assert words in refusal(inflight(line))


def test_a_config_shared_with_a_server_opens_and_what_it_cannot_change_is_named(inflight):
    Path("shared.yaml").write_text("model: mine\nquantization: fp8\nmax_batch_size: 1")
    result = inflight("simulate load.jsonl --config shared.yaml")
    assert result.exit_code == 0 and "max_batch_size = 1" in result.stdout
    assert [line.split()[2] for line in result.stderr.splitlines()] == ["quantization", "model"]


def test_a_load_setting_that_would_do_nothing_is_refused_in_a_config_too(inflight):
    Path("load.yaml").write_text("prefixes: 4")
    assert "--prefixes needs" in refusal(inflight(f"bench {URL} --config load.yaml"))


def test_a_profile_is_not_fitted_to_two_models(inflight):
    inflight("simulate load.jsonl --step-log log")
    for model in "ab":
        Path(model).write_text(Path("log").read_text().replace('"settings": {', f'"settings": {{"model": "{model}", '))
    assert "are of a and b" in refusal(inflight("profile a b"))
    assert "the log is of a: add --model" in refusal(inflight("profile a --calibrate"))


def test_an_environment_variable_need_not_apply_to_every_command(inflight, monkeypatch):
    monkeypatch.setenv("INFLIGHT_DEVICE", "cuda")
    monkeypatch.setenv("INFLIGHT_API_KEY", "key")
    assert "--url must be like" in refusal(inflight(f"bench {URL}"))
    assert inflight("bench load.jsonl --model llama-3.2-1b --random-weights --step-time 0").exit_code == 0
