"""Hang-ups, stalls, a full queue, and the ends of processes."""

import contextlib
import json
import signal
import socket
from unittest.mock import MagicMock

import httpx
import psutil
import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inflight.server.connection import Connection
from tests.server.models import save_sentencepiece_model
from tests.server.support import CHAT, COMPLETIONS, ENDLESS, HELLO, RESPONSES, Server, events_of, read_to_end, wait_for


def finish_of(server, request_id):
    (id,) = (each["id"] for each in server.logged("arrived") if each["tags"]["request_id"] == request_id)
    return wait_for(lambda: [each for each in server.logged("finished") if each["id"] == id])[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """No chat template and no weights. Its repository would like its own code to run."""
    folder = tmp_path_factory.mktemp("base")
    save_sentencepiece_model(folder, None)
    (folder / "theirs.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    hooks = {"config.json": {"AutoConfig": "theirs.C"}, "tokenizer_config.json": {"AutoTokenizer": ["theirs.T"] * 2}}
    for name, hook in hooks.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"auto_map": hook}))
    return folder


def test_a_client_that_hangs_up_is_stopped_within_two_steps(base_model):
    def hang_up(connection, name):
        connection.close()
        server.http.get("/health")  # the server has now seen the hang-up, however busy the machine is
        seen = server.metric("inflight_steps_total")
        finish = finish_of(server, name)
        steps = [
            each["step"]
            for each in server.steps()
            if finish["id"] in (*each.get("context", ()), *each.get("generation", ()))
        ]
        assert finish["reason"] == "abort" and max(steps, default=0) <= seen + 2
        return finish["output_tokens"], len(steps)

    with Server(base_model, "--step-time", 0.1, "--max-batch-size", 1, "--max-num-tokens", 4) as server:
        for stream in (False, True):
            generating = server.send(COMPLETIONS, request_id=f"generating {stream}", stream=stream, **ENDLESS)
            server.wait_until(running=1)
            queued = server.send(COMPLETIONS, request_id=f"queued {stream}", stream=stream, **ENDLESS)
            server.wait_until(running=1, waiting=1)
            assert hang_up(queued, f"queued {stream}") == (0, 0)
            assert hang_up(generating, f"generating {stream}")[0] > 0
            server.wait_until_idle()
            in_context = server.send(COMPLETIONS, request_id=f"context {stream}", stream=stream, prompt=[9] * 500)
            server.wait_until(running=1)
            assert hang_up(in_context, f"context {stream}")[0] == 0
            server.wait_until_idle()
        assert server.metric('inflight_http_responses_total{status="499"}') == 3
        assert "--chat-template" in server.refusal(CHAT, messages=HELLO)["message"]
        assert not (base_model / "ran").exists()


def test_a_client_that_stops_reading_loses_its_seat_while_others_go_on(paced):
    with paced.send(COMPLETIONS, 1024, "stalled", stream=True, logprobs=20, **ENDLESS) as stalled:
        stalled.recv(1, socket.MSG_PEEK)
        assert paced.post(COMPLETIONS, prompt="Go")["usage"]["completion_tokens"] == 16
        assert finish_of(paced, "stalled")["reason"] == "abort"
        paced.wait_until_idle()
        with contextlib.suppress(ConnectionResetError):
            assert b"[DONE]" not in read_to_end(stalled)


def test_a_slow_reader_is_dropped_only_once_a_whole_timeout_brings_no_progress(monkeypatch):
    monkeypatch.setattr(HttpToolsProtocol, "__init__", lambda _: None)
    connection = Connection(stall_timeout=20)
    connection.flow, connection.loop, connection.transport = MagicMock(), MagicMock(), MagicMock()
    connection.transport.get_write_buffer_size.side_effect = [900_000, 600_000, 300_000, 300_000]
    connection.pause_writing()
    for _ in range(3):
        connection.transport.abort.assert_not_called()
        _, on_timeout, *arguments = connection.loop.call_later.call_args.args
        on_timeout(*arguments)
    connection.transport.abort.assert_called_once()


def test_a_full_queue_gets_429_and_priority_orders_it(paced):
    paced.wait_until_idle()
    running = [paced.send(COMPLETIONS, **ENDLESS) for _ in range(2)]
    paced.wait_until(running=2)
    waiting = [paced.send(COMPLETIONS, request_id=f"rank {rank}", prompt="Go", priority=rank) for rank in (5, -5, 0)]
    paced.wait_until(running=2, waiting=3)
    reply = paced.http.post(COMPLETIONS, json={"prompt": "Go", "stream": True})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert 0 < paced.metric("vllm:kv_cache_usage_perc") < 1
    running[0].close()
    timings = [json.loads(read_to_end(each).partition(b"\r\n\r\n")[2])["timings"] for each in waiting]
    running[1].close()
    assert all(each["waited_for"]["batch_size"] > 0 for each in timings)
    assert finish_of(paced, "rank -5")["time"] < finish_of(paced, "rank 0")["time"] < finish_of(paced, "rank 5")["time"]
    paced.wait_until_idle()


def test_sequences_that_are_paused_again_and_again_still_finish(tiny):
    body = {"prompt": [[20 + at] for at in range(8)], "max_tokens": 200, "ignore_eos": True, "cache_salt": "paused"}
    before = len(tiny.logged("paused"))
    assert tiny.post(COMPLETIONS, **body)["usage"]["completion_tokens"] == 1600
    paused = tiny.logged("paused")[before:]
    assert max(map(paused.count, paused)) > 1


def test_when_the_engine_dies_open_requests_get_errors_and_the_server_exits(base_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% generation %}{{ messages[0].content }}{% endgeneration %}", encoding="utf-8-sig")
    with Server(base_model, "--step-time", 0.1, "--chat-template", template) as server:
        assert server.post("/tokenize", messages=HELLO, add_special_tokens=True) == server.post(
            "/tokenize", prompt="Hello"
        )
        unstreamed, streamed = (server.send(COMPLETIONS, stream=stream, **ENDLESS) for stream in (False, True))
        response = server.send(RESPONSES, input="Go", stream=True)
        server.wait_until(running=3)
        server.engine.kill()
        assert read_to_end(unstreamed).startswith(b"HTTP/1.1 503")
        assert events_of(read_to_end(streamed).decode())[-1]["error"]["type"] == "server_error"
        assert [each["type"] for each in events_of(read_to_end(response).decode())[-2:]] == ["error", "response.failed"]
        with contextlib.suppress(httpx.TransportError):
            assert server.http.get("/health").status_code == 503
        assert server.process.wait(60) == 1 and "died of SIGKILL" in server.log()


def test_a_suspended_engine_is_unwell_and_one_that_stays_stuck_ends_the_server(base_model):
    def health():
        return server.http.get("/health").status_code

    with Server(base_model, "--step-time", 0.01, "--step-timeout", 3) as server:
        assert "on a cost model, with a cache of 4,194,304 tokens" in server.log()
        server.engine.suspend()
        wait_for(lambda: health() == 503)
        assert "suspended" in server.refusal(COMPLETIONS, 503, prompt="Go")["message"]
        server.engine.resume()
        wait_for(lambda: health() == 200)
        with server.send(COMPLETIONS, **ENDLESS) as stuck:
            server.wait_until(running=1)
            server.engine.suspend()
            assert b"--step-timeout" in read_to_end(stuck)
        assert server.process.wait(60) == 1


def test_a_model_with_no_tokenizer_takes_ids_and_its_engine_does_not_outlive_a_killed_server():
    with Server("llama-3.2-1b", "--random-weights", "--step-time", 0.01) as server:
        assert server.post(COMPLETIONS, prompt=[1], max_tokens=2)["usage"]["completion_tokens"] == 2
        assert "no tokenizer" in server.refusal(COMPLETIONS, prompt=[1], logprobs=1)["message"]
        with server.send(COMPLETIONS, **ENDLESS | {"prompt": [1]}):
            server.wait_until(running=1)
            server.process.kill()
            wait_for(lambda: is_gone(server.engine))


def test_sigterm_refuses_new_work_lets_streams_finish_and_ends_the_rest_at_the_deadline(base_model):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with Server(base_model, "--step-time", 0.05, "--shutdown-timeout", 2.5) as server:
        long = server.send(COMPLETIONS, stream=True, **ENDLESS)
        lingering = socket.create_connection(("127.0.0.1", server.port))
        lingering.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{")
        server.wait_until(running=1)
        short = server.send(COMPLETIONS, prompt="Go", max_tokens=10, stream=True)
        short.recv(1)
        for process in (server.process, server.engine, *server.engine.children()):  # as systemd does
            process.send_signal(signal.SIGTERM)
        wait_for(refuses)
        assert events_of(read_to_end(short).decode())[-1] == "[DONE]"
        assert "shutting down" in events_of(read_to_end(long).decode())[-1]["error"]["message"]
        assert server.process.wait(60) == 0 and is_gone(server.engine)
