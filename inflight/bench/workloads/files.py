"""Reads a workload: JSON Lines of ours or trtllm-bench's, ShareGPT, a step log or a trace. The content tells which."""

import csv
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from inflight.bench.workloads.replay import StepLogReplay
from inflight.bench.workloads.rows import MAX_LENGTH, WorkloadRow, count, number
from inflight.errors import InflightError
from inflight.scheduler import step_log
from inflight.settings import suggestion

Record = dict[str, Any]
Records = Iterable[tuple[int, Record]]  # with their line numbers
FIELDS = (
    *("id", "arrival", "prompt_tokens", "prompt", "messages", "output_tokens", "max_tokens"),
    *("priority", "tenant", "user", "cache_salt", "adapter", "target_ttft_ms", "whole"),
)
AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
BURSTGPT_COLUMNS = ("timestamp", "request tokens", "response tokens")
MOONCAKE_BLOCK = 512
LOOKAHEAD = 1000  # rows of a trace that are read past those needed, in case some are out of order
TRTLLM_FIELDS = {"task_id": "id", "logits": "prompt", "input_ids": "prompt"}  # its ids win over its text
SHAREGPT_USERS = ("human", "user")
SHAREGPT_ROLES = (*SHAREGPT_USERS, "gpt", "assistant", "chatgpt", "bing", "bard", "system")
BYTES_PER_TOKEN = 4  # estimates a ShareGPT answer's length with no tokenizer, so every server gets the same load
_SPACE = re.compile(r"\s*")
logger = logging.getLogger(__name__)


def read_workload(path: Path, requests: int | None = None, seconds: float = math.inf) -> list[WorkloadRow]:
    """The rows by arrival, and then in the file's order.

    A trace may have millions, so it is read only as far as its first `requests` rows, or its first `seconds`.
    """
    rows = sorted(_read(path, requests, seconds), key=attrgetter("arrival"))
    if not rows:
        raise InflightError(f"{path} has no requests.")
    return rows


def read_step_log(path: Path) -> tuple[Record, Records]:
    """A step log's settings, and its other lines."""
    return _step_log(path, _lines(path))


def _read(path: Path, requests: int | None, seconds: float) -> Iterable[WorkloadRow]:
    first = next(rest := _lines(path))
    lines, opening = chain([first], rest), first[1].lstrip()[0]
    if opening not in "{[":
        rows = _trace_start(_csv_rows(path, first[0], lines), requests, seconds)
        return _with_common_cap([replace(row, arrival=round(row.arrival - rows[0].arrival, 6)) for row in rows])
    if opening == "{" and next(_records(path, [first]))[1].get("format") == step_log.FORMAT:
        return _replay(path, _step_log(path, lines)[1])
    records = _records(path, lines) if opening == "{" else _listed_records(path, list(lines))
    if (record := next(records, None)) is None:
        return []
    records = chain([record], records)
    if "conversations" in record[1]:
        return _with_common_cap(_sharegpt(path, records))
    if "input_length" in record[1]:
        return _with_common_cap(_trace_start(_rows(path, records, _mooncake), requests, seconds))
    return _rows(path, records, _ours)


def _trace_start(rows: Iterator[WorkloadRow], requests: int | None, seconds: float) -> list[WorkloadRow]:
    """The earliest rows. Reading ends once LOOKAHEAD more have followed them in order of time."""
    read: list[WorkloadRow] = []
    in_order, start = 0, math.inf
    for row in rows:
        in_order = in_order + 1 if read and row.arrival >= read[-1].arrival else 1
        start = min(start, row.arrival)
        read.append(row)
        if (needed := in_order - LOOKAHEAD) > 0 and (needed == requests or read[-LOOKAHEAD].arrival > start + seconds):
            break
    return sorted(read, key=attrgetter("arrival"))[:requests]


def _with_common_cap(rows: list[WorkloadRow]) -> list[WorkloadRow]:
    """Public data lacks each request's max_tokens. Using its answer's length would tell policies the future."""
    cap = max((row.output_tokens for row in rows), default=0)
    return [replace(row, max_tokens=cap, max_tokens_assumed=True) for row in rows]


def _step_log(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[Record, Records]:
    def later_records() -> Iterator[tuple[int, Record]]:
        for line, record in records:
            if "format" in record:
                raise InflightError(f"{path}, line {line}: another run's log begins here. Split the file at this line.")
            yield line, record

    records = _records(path, (each for each in lines if not _is_half_written(each[1])))
    _, header = next(records, (1, {}))
    if header.get("format") != step_log.FORMAT or not isinstance(header.get("settings"), dict):
        raise InflightError(f"{path} is not a step log: write one with --step-log.")
    if header.get("version") != step_log.VERSION:
        raise InflightError(f"{path} is a step log of version {header.get('version')}, not {step_log.VERSION}.")
    return header["settings"], later_records()


def _is_half_written(text: str) -> bool:
    """The last line may be cut short if its server is still writing, or was killed."""
    try:
        if not text.endswith("\n"):
            json.loads(text)
    except ValueError:
        return True
    return False


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    """Name the line in whatever a bad record raises."""
    try:
        yield
    except KeyError as error:
        raise InflightError(f"{path}, line {line}: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, RecursionError, csv.Error) as error:
        raise InflightError(f"{path}, line {line}: {str(error).rstrip('.')}.") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((line, text) for line, text in enumerate(file, 1) if text.strip())
            if not (first := next(lines, None)):
                raise InflightError(f"{path} is empty.")
            yield from chain([first], lines)
    except OSError as error:
        raise InflightError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InflightError(f"{path} is not UTF-8 text: save it as that.") from error


def _records(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Record]]:
    for line, text in lines:
        with at_line(path, line):
            try:
                record = json.loads(text)
            except json.JSONDecodeError as error:
                raise ValueError(f"each line must be a JSON object ({error.msg} at column {error.colno})") from None
            if not isinstance(record, dict):
                raise ValueError("each line must be a JSON object")
        yield line, record


def _listed_records(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[int, Record]]:
    """The objects of one JSON list, each with the line on which it begins."""
    text, decoder = "".join(text for _, text in lines), json.JSONDecoder()
    index = counted = 0

    def line_at(position: int) -> int:
        nonlocal index, counted
        index, counted = index + text.count("\n", counted, position), position
        return lines[min(index, len(lines) - 1)][0]

    def after_space(position: int) -> int:
        return space.end() if (space := _SPACE.match(text, position)) else position

    position = after_space(text.index("[") + 1)
    while not text.startswith("]", position):
        line = line_at(position)
        try:
            record, end = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            line, reason = line_at(getattr(error, "pos", position)), getattr(error, "msg", "Too deep")
            raise InflightError(f"{path}, line {line}: this is not JSON ({reason}).") from None
        position = after_space(end)
        if not isinstance(record, dict) or not text.startswith((",", "]"), position):
            raise InflightError(f"{path}, line {line}: a list must hold JSON objects, each followed by , or ].")
        yield line, record
        position = after_space(position + (text[position] == ","))
    if (rest := after_space(position + 1)) < len(text):
        raise InflightError(f"{path}, line {line_at(rest)}: nothing may follow the list's end.")


def _rows(path: Path, records: Records, convert: Callable[[Record, str], WorkloadRow]) -> Iterator[WorkloadRow]:
    """`convert` is given a record, and the id for a row that has none."""
    ids: set[str] = set()
    for line, record in records:
        with at_line(path, line):
            row = convert(record, f"row-{len(ids) + 1}")
            if row.id in ids:
                raise ValueError(f"the id {row.id!r} is used twice")
        ids.add(row.id)
        yield row


def _ours(record: Record, id: str) -> WorkloadRow:
    if record.get("arrival", 0) is None:
        raise ValueError("arrival is null: give a time, or leave the field out for 0")
    record = {name: value for name, value in record.items() if value is not None}
    record |= {ours: record.pop(theirs) for theirs, ours in TRTLLM_FIELDS.items() if theirs in record}
    for name in record.keys() - FIELDS:
        # Unknown fields are allowed, but a misspelt one must not fall back on its default.
        if hint := suggestion(name.lower(), set(FIELDS) - record.keys()):
            raise ValueError(f"there is no field {name!r}.{hint}")
    prompt, messages = record.get("prompt"), record.get("messages")
    if isinstance(prompt, list):
        if not prompt or not all(type(token) is int and 0 <= token < 2**31 for token in prompt):
            raise ValueError("prompt must be text or a list of token ids")
        record["prompt_tokens"] = len(prompt)
    elif prompt is not None and not isinstance(prompt, str):
        raise ValueError("prompt must be text or a list of token ids")
    if messages is not None and not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError("messages must be a list of objects")
    if not (prompt or messages or "prompt_tokens" in record):
        raise ValueError("the prompt is missing: give prompt, messages or prompt_tokens")
    if not isinstance(record.get("whole", False), bool):
        raise ValueError(f"whole must be true or false, not {record['whole']!r:.40}")
    max_tokens = count(record, "max_tokens") if "max_tokens" in record else None
    return WorkloadRow(
        id=str(record.get("id", id)),
        arrival=number(record, "arrival", 0.0),
        prompt_tokens=count(record, "prompt_tokens", 0, minimum=1),
        output_tokens=count(record, "output_tokens", max_tokens),
        max_tokens=max_tokens,
        prompt=prompt,
        messages=messages,
        priority=count(record, "priority", 0, minimum=-MAX_LENGTH),
        tenant=str(record.get("tenant", record.get("user", ""))),
        cache_salt=str(record.get("cache_salt", "")),
        adapter=str(record.get("adapter", "")),
        target_ttft_ms=number(record, "target_ttft_ms") if "target_ttft_ms" in record else None,
        whole=record.get("whole") is True,
    )


def _sharegpt(path: Path, records: Records) -> list[WorkloadRow]:
    """Each question that has an answer is a turn. A system message goes before the first."""
    rows, unanswered = [], []
    for place, (line, record) in enumerate(records, 1):
        with at_line(path, line):
            said = [(str(message["from"]).strip().lower(), message["value"]) for message in record["conversations"]]
            for speaker, text in said:
                if speaker not in SHAREGPT_ROLES:
                    raise ValueError(f"from must be one of {', '.join(SHAREGPT_ROLES)}, not {speaker!r:.40}")
                if not isinstance(text, str):
                    raise ValueError("a message's value must be text")
        opening = "".join(text + "\n\n" for speaker, text in said if speaker == "system")
        exchanges = [
            (question, answer)
            for (asker, question), (answerer, answer) in pairwise(each for each in said if each[0] != "system")
            if asker in SHAREGPT_USERS and answerer not in SHAREGPT_USERS and question and answer
        ]
        if not exchanges:
            unanswered.append(line)
        for turn, (question, answer) in enumerate(exchanges, 1):
            length = -(-len(answer.encode(errors="replace")) // BYTES_PER_TOKEN)
            follows, prompt = (f"{place}.{turn - 1}", question) if turn > 1 else (None, opening + question)
            rows.append(WorkloadRow(id=f"{place}.{turn}", prompt=prompt, output_tokens=length, follows=follows))
    if unanswered:
        message = "%s: %d conversations have no question with an answer, and are left out. The first is on line %d."
        logger.warning(message, path, len(unanswered), unanswered[0])
    return rows


def _mooncake(record: Record, id: str) -> WorkloadRow:
    length = count(record, "input_length", minimum=1)
    names = [count({"hash_ids": each}, "hash_ids") + 1 for each in record.get("hash_ids", ())]
    starts = range(0, length, MOONCAKE_BLOCK)
    if names and len(names) != len(starts):
        raise ValueError(f"{length} tokens need {len(starts)} hash_ids, one for each {MOONCAKE_BLOCK}")
    return WorkloadRow(
        id=id,
        arrival=number(record, "timestamp") / 1000,
        prompt_tokens=length,
        output_tokens=count(record, "output_length"),
        pieces=[(name, min(MOONCAKE_BLOCK, length - start)) for name, start in zip(names, starts, strict=False)],
    )


def _csv_rows(path: Path, first_line: int, lines: Iterator[tuple[int, str]]) -> Iterator[WorkloadRow]:
    for header in lines:
        if AZURE_COLUMNS[1] in header[1].lower():
            return _rows(path, _csv_records(path, header, lines), _azure_row)
        if BURSTGPT_COLUMNS[1] in header[1].lower():
            return _rows(path, _answered(path, _csv_records(path, header, lines)), _burstgpt_row)
    raise InflightError(
        f"{path}, line {first_line}: a workload has a JSON object on each line, or the columns TIMESTAMP, "
        "ContextTokens and GeneratedTokens, or Timestamp, Request tokens and Response tokens."
    )


def _csv_records(path: Path, header: tuple[int, str], lines: Iterator[tuple[int, str]]) -> Records:
    delimiter = max(",;\t|", key=header[1].count)
    names: list[str] = []
    for line, text in chain([header], lines):
        with at_line(path, line):
            cells = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
            if names and any(cells[len(names) :]):
                raise ValueError("there are more cells than columns")
        if not names:
            names = [name.lower() for name in cells]
        elif any(cells):
            yield line, dict(zip(names, cells, strict=False))


def _azure_row(record: Record, id: str) -> WorkloadRow:
    time, prompt, output = AZURE_COLUMNS
    try:
        moment = datetime.fromisoformat(record[time])
    except ValueError:
        raise ValueError(f"the time must be like 2023-11-16 18:15:46.68, not {record[time]!r:.40}") from None
    arrival = (moment - datetime(2020, 1, 1, tzinfo=moment.tzinfo and UTC)).total_seconds()
    return WorkloadRow(
        id=id, arrival=arrival, prompt_tokens=count(record, prompt, minimum=1), output_tokens=count(record, output)
    )


def _answered(path: Path, records: Records) -> Records:
    """BurstGPT has a row of no tokens for each request that failed."""
    told = False
    for line, record in records:
        with at_line(path, line):
            failed = not all(count(record, name) for name in BURSTGPT_COLUMNS[1:])
        if not failed:
            yield line, record
        elif not told:
            told = True
            logger.warning(
                "%s: requests that failed, with 0 tokens, are left out. The first is on line %d.", path, line
            )


def _burstgpt_row(record: Record, id: str) -> WorkloadRow:
    time, prompt, output = BURSTGPT_COLUMNS
    return WorkloadRow(
        id=id, arrival=number(record, time), prompt_tokens=count(record, prompt), output_tokens=count(record, output)
    )


def _replay(path: Path, records: Records) -> list[WorkloadRow]:
    replay = StepLogReplay()
    for line, record in records:
        with at_line(path, line):
            replay.read(record)
    return replay.rows()
