import json

import pytest

from inflight import InflightError
from inflight.bench.workloads.files import read_workload
from tests.scheduler.harness import rows_of, run_rows, spell

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2024-03-01 09:59:59.7500000,12,3\r\n2024-03-01 10:00:01.0000000,7,9\r\n"
)
ROW = '{"id": "A", "prompt_tokens": 6, "output_tokens": 2}\n'


def read(folder, text):
    (folder / "workload").write_bytes(text.encode())
    return read_workload(folder / "workload")


def test_rows_come_by_arrival_and_then_in_the_files_order(tmp_path):
    text = '\ufeff{"id": 9, "arrival": 1, "prompt": [5, 6], "max_tokens": 4}\r\n\r\n' + ROW + ROW.replace("A", "0")
    assert [(row.id, row.prompt_tokens, row.output_tokens) for row in read(tmp_path, text)] == [
        ("A", 6, 2),
        ("0", 6, 2),
        ("9", 2, 4),
    ]


@pytest.mark.parametrize(
    "text", [AZURE, "\ufeffA trace\n" + AZURE.replace(",", ";") + ";;\n", AZURE.upper().replace(",", ", ")]
)
def test_an_azure_trace_counts_from_its_first_request(tmp_path, text):
    rows = read(tmp_path, text)
    assert [(row.arrival, row.prompt_tokens, row.output_tokens) for row in rows] == [(0, 12, 3), (1.25, 7, 9)]


def test_equal_mooncake_ids_are_a_shared_prefix(tmp_path):
    lines = [{"timestamp": 1500 * n, "input_length": 600, "output_length": 2, "hash_ids": [0, n + 1]} for n in (0, 1)]
    rows = read(tmp_path, "\n".join(map(json.dumps, lines)))
    first, second = (row.placeholder_prompt(index) for index, row in enumerate(rows))
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 512 + [False] * 88
    assert rows[1].arrival == 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROW + "\n" + ROW, "line 3: the id 'A' is used twice"),
        (ROW + '{"prompt_tokens": 6,', "line 2: each line must be a JSON object"),
        (ROW.replace("6", "0"), "line 1: prompt_tokens must be a number, 1 or more"),
        (ROW.replace("6", "6.5"), "line 1: prompt_tokens must be a whole number"),
        (ROW.replace("6", "1e12"), "line 1: prompt_tokens must be a whole number up to"),
        (ROW.replace('"id": "A"', '"arival": 3'), "line 1: there is no field 'arival'. Did you mean arrival"),
        (ROW.replace('"id": "A"', '"arrival": NaN'), "line 1: arrival must be a number"),
        (ROW.replace('"id": "A"', '"arrival": null'), "line 1: arrival is null"),
        ('{"prompt": "", "output_tokens": 1}', "line 1: the prompt is missing"),
        ('{"prompt": "Hi"}', "line 1: output_tokens is missing"),
        ('{"prompt": ["Hi"], "output_tokens": 1}', "line 1: prompt must be text or a list of token ids"),
        (AZURE + "01/02/2024 10:00,1,1", "line 4: the time must be like"),
        (AZURE + "2024-03-01 10:00:02,1,200,5", "line 4: there are more cells than columns"),
        ("a,b\n1,2", "line 1: a workload has a JSON object on each line"),
        ('{"format": "inflight-step-log", "version": 9, "settings": {}}', "version 9"),
        (ROW.replace('"id": "A"', '"whole": "true"'), "line 1: whole must be true or false"),
        ('{"format": "inflight-step-log", "version": 1, "settings": {}}\n' * 2, "line 2: another run's log begins"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, text, message):
    with pytest.raises(InflightError, match=message):
        read(tmp_path, text)


def test_a_step_log_replays_to_the_same_schedule_shared_prefixes_and_all(tmp_path):
    fields = {
        "A": {"prompt": [7] * 9, "max_tokens": 30},
        "B": {"prompt": [7] * 4 + [8] * 9, "priority": -1},
        "C": {"prompt": [7] * 4 + [8] * 4 + [9]},
        "D": {"prompt": [7] * 9 + [0] * 4 + [5]},  # goes on from A's answer
    }
    settings = {"prefix_cache": True, "max_batch_size": 2}
    steps, _ = run_rows(tmp_path, rows_of("A(9,5) B(13,2) C(9,3)@1.5 D(14,2)@9", **fields), **settings)
    text = (tmp_path / "steps.jsonl").read_text()
    rows = [{name: getattr(row, name) for name in row.__slots__} for row in read(tmp_path, text + '{"step": 9, "ti')]
    assert "A:5" in spell(steps) and "D:2" in spell(steps)
    assert run_rows(tmp_path, rows, **settings)[0] == steps


def test_trtllm_benchs_ids_win_over_its_text(tmp_path):
    lines = [
        {"task_id": 7, "prompt": "Hi", "input_ids": [5, 6, 7], "output_tokens": 4},
        {"task_id": 8, "logits": [1], "output_tokens": 2},
        {"task_id": 9, "prompt": "Hi", "output_tokens": 1},
    ]
    rows = read(tmp_path, "\n".join(map(json.dumps, lines)))
    assert [(row.id, row.prompt, row.output_tokens) for row in rows] == [
        ("7", [5, 6, 7], 4),
        ("8", [1], 2),
        ("9", "Hi", 1),
    ]


def talk(*said):
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in said]}


TALKS = [
    talk(("system", "Be brief."), ("human", "One?"), ("gpt", "12345"), ("human", "Two?"), ("gpt", "1"), ("human", "?")),
    talk(("gpt", "Nobody asked.")),
    talk(("gpt", "Cut off."), ("user", "Three?"), ("bard", "123456789")),
]


@pytest.mark.parametrize("text", [json.dumps(TALKS), json.dumps(TALKS, indent=2), "\n".join(map(json.dumps, TALKS))])
def test_sharegpt_gives_turns_and_reports_what_it_leaves_out(tmp_path, caplog, text):
    assert [(row.id, row.follows, row.prompt, row.output_tokens) for row in read(tmp_path, text)] == [
        ("1.1", None, "Be brief.\n\nOne?", 2),
        ("1.2", "1.1", "Two?", 1),
        ("3.1", None, "Three?", 3),
    ]
    assert "1 conversations have no question with an answer" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[\n{ROW},\n\n{ROW.replace('6', '-1')}]", "line 5: prompt_tokens must be"),
        (f"[\n{ROW},\n{{'id':\n1}}]", "line 4: this is not JSON"),
        (f"[{ROW}{ROW}]", "line 1: a list must hold JSON objects, each followed by"),
        (f"[{ROW}]\n{ROW}", "line 3: nothing may follow"),
        (f"[{ROW},", "line 2: this is not JSON"),
        ('[\n{"conversations": []},\n{"conversations": [{"from": "human"}]}]', "line 3: 'value' is missing"),
        (json.dumps([talk(("human.", "Hi"), ("gpt", "Ho"))]), "line 1: from must be one of human, user"),
        ("[]", "has no requests"),
    ],
)
def test_a_bad_row_of_a_json_list_is_named_by_its_line(tmp_path, text, message):
    with pytest.raises(InflightError, match=message):
        read(tmp_path, text)


def test_a_step_log_that_was_cut_after_a_brace_opens(tmp_path):
    run_rows(tmp_path, rows_of("A(4,2)"))
    assert len(read(tmp_path, (tmp_path / "steps.jsonl").read_text() + '{"step": 3, "context": {}')) == 1


@pytest.mark.parametrize(("more", "cells"), [("", ""), ("Session ID,Elapsed time,", ",4,")])
def test_burstgpt_is_read_without_its_failed_requests(tmp_path, caplog, more, cells):
    lines = [(7, 300, 20), (9, 0, 0), (9, 50, 0), (12.0, 40, 90)]
    (tmp_path / "trace.csv").write_text(
        f"Timestamp,{more}Model,Request tokens,Response tokens,Total tokens,Log Type\r\n"
        + "".join(f"{at},{cells}GPT-4,{asked},{got},{asked + got},API log\r\n" for at, asked, got in lines)
    )
    rows = [
        (it.arrival, it.prompt_tokens, it.output_tokens, it.max_tokens) for it in read_workload(tmp_path / "trace.csv")
    ]
    assert rows == [(0, 300, 20, 90), (5, 40, 90, 90)] and "first is on line 3" in caplog.text
