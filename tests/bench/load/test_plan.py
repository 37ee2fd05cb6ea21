import numpy as np
import pytest
import tokenizers

from inflight import InflightError
from inflight.bench.load.plan import plan_loads
from inflight.bench.load.prompts import WORDS, Prompts
from inflight.bench.load.settings import LoadSettings
from inflight.bench.workloads.rows import WorkloadRow
from inflight.models.checkpoints.files import open_checkpoint
from tests.support import MODEL


def plan(**settings):
    return plan_loads(LoadSettings.of(settings))


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(burstiness):
    (load,) = plan(request_rate=50, requests=10_000, burstiness=burstiness)
    gaps = np.diff([row.arrival for row in load.rows])
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness, rel=0.1, abs=1e-3)


def test_lists_sweep_the_same_lengths():
    first, second = plan(request_rate="2, inf", requests=200, input_tokens="3-5", output_tokens=7)
    assert (first.label, second.label) == ("2 a second", "all at once")
    assert {row.arrival for row in second.rows} == {0}
    assert [row.prompt_tokens for row in first.rows] == [row.prompt_tokens for row in second.rows]
    assert {(row.prompt_tokens, row.output_tokens) for row in first.rows} == {(3, 7), (4, 7), (5, 7)}


def test_a_range_on_a_log_scale_has_its_median_at_the_geometric_mean():
    lengths = [row.output_tokens for row in plan(requests=2000, output_tokens="log:10-1000")[0].rows]
    assert np.percentile(lengths, [0, 50, 100]) == pytest.approx([10, 100, 1000], rel=0.1)


def test_a_duration_is_not_cut_short_for_want_of_requests():
    assert plan(request_rate=5, duration=60)[0].rows[-1].arrival == pytest.approx(59.8)
    assert len(plan(concurrency=2, duration=3)[0].rows) > 3000
    assert len(plan(concurrency=2, duration=3, requests=7)[0].rows) == 7


def test_the_chatqna_preset_grows_with_the_nodes():
    (load,) = plan(preset="chatqna", nodes=2)
    assert (len(load.rows), load.concurrency, load.closed) == (1280, 256, True)
    assert {(row.prompt_tokens, row.output_tokens) for row in load.rows} == {(1024, 128)}


def test_a_file_keeps_its_times_unless_a_load_is_given(tmp_path):
    path = tmp_path / "load.jsonl"
    path.write_text("".join(f'{{"arrival": {at}, "prompt_tokens": 1, "output_tokens": 1}}\n' for at in (10, 14, 30)))
    assert [row.arrival for row in plan(workload=path, speedup=2, requests=2)[0].rows] == [5, 7]
    assert [row.arrival for row in plan(workload=path, concurrency=2)[0].rows] == [0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_tokens": "9-3"}, "--input-tokens must be a length like"),
        ({"request_rate": "1,nan"}, "--request-rate must be from 1e-9 to 1e9"),
        ({"request_rate": 1e9}, "at most 5,000,000 requests"),
        ({"workload": "a", "output_tokens": 3}, "--output-tokens is for made-up requests"),
        ({"concurency": 3}, "Did you mean concurrency"),
    ],
)
def test_a_bad_load_is_refused_with_its_cause(settings, message):
    with pytest.raises(InflightError, match=message):
        plan(**settings)


@pytest.mark.parametrize("model", [MODEL, "openai-community/gpt2"])
def test_each_word_is_one_token(model):
    tokenizer = tokenizers.Tokenizer.from_file(str(open_checkpoint(model).folder / "tokenizer.json"))
    assert len(tokenizer.encode("".join(WORDS))) == len(WORDS) == 256


def test_prompts_share_their_prefix_within_a_run_and_nothing_across_runs():
    rows = plan(requests=3, shared_prefix_tokens=20, prefixes=2, input_tokens=10)[0].rows
    run, later = Prompts(), Prompts()
    first, second, third = map(run.synthetic_ids, rows)
    assert first[:20] == third[:20] != second[:20] and first[20:] != third[20:]
    assert first[:4] != later.synthetic_ids(rows[0])[:4]
    own = WorkloadRow(id="A", prompt=list(range(10)), output_tokens=1)
    assert run.marked(own)[4:] == own.prompt[4:] and run.marked(own)[:4] != later.marked(own)[:4]


def write_trace(path, seconds, mooncake=False):
    azure = (f"2024-05-10 {at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}+00:00,{at + 1},2\n" for at in seconds)
    others = (f'{{"timestamp": {1000 * at}, "input_length": {at + 1}, "output_length": 2}}\n' for at in seconds)
    path.write_text("".join(others) if mooncake else "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(azure))
    return path


@pytest.mark.parametrize("mooncake", [False, True])
@pytest.mark.parametrize(
    "extent", [{"requests": 100}, {"duration": 50, "speedup": 2}, {"duration": 50, "request_rate": 2}]
)
def test_a_trace_is_read_only_as_far_as_it_is_needed(tmp_path, extent, mooncake):
    path = write_trace(tmp_path / "trace", [1, 0, *range(2, 2000)], mooncake)
    path.write_text(path.read_text() + "a line that nothing may reach")
    assert [row.prompt_tokens for row in plan(workload=path, **extent)[0].rows[:100]] == list(range(1, 101))


def test_a_trace_that_is_sorted_backwards_still_gives_its_earliest_requests(tmp_path):
    path = write_trace(tmp_path / "trace", range(2000, -1, -1))
    rows = plan(workload=path, requests=2)[0].rows
    assert [(row.arrival, row.prompt_tokens) for row in rows] == [(0, 1), (1, 2)]


def test_a_file_with_too_few_requests_says_so(tmp_path, caplog):
    plan(workload=write_trace(tmp_path / "trace", range(3)), requests=5)
    assert "only 3 of the 5 requests" in caplog.text
