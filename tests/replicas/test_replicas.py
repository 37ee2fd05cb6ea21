"""Two replicas of a cost model, on a Ray of the server's own."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from playwright.sync_api import expect

from inflight.models.checkpoints.files import open_checkpoint
from tests.server.support import CHAT, COMPLETIONS, ENDLESS, Server, events_of, sign_in, wait_for
from tests.support import MODEL

BLOCKS = 1024  # of each replica


def processes(server):
    frontend = psutil.Process(server.process.pid)
    return [frontend, *frontend.children(recursive=True)]


def engines(server):
    return [each for each in processes(server) if "inflight.engine.process.worker" in command_of(each)]


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def wait_for_both(server):
    wait_for(lambda: server.metric("inflight_kv_cache_blocks") == 2 * BLOCKS, 120)


@pytest.fixture(scope="module")
def server():
    limits = "--max-batch-size", 2, "--max-queue-size", 1, "--kv-cache-tokens", 16 * BLOCKS, "--block-size", 16
    folder = open_checkpoint(MODEL).folder  # given a name, each process would hold a connection to the hub
    keys = "--api-key", "key", "--admin-key", "key"
    with Server(folder, "--replicas", 2, "--step-time", 0.01, *limits, *keys, key="key") as it:
        yield it


def test_ray_listens_on_loopback_alone_and_leaves_out_the_process_that_queries_clouds(server):
    sockets = [each for process in processes(server) for each in process.net_connections()]
    addresses = [ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end]
    assert len(addresses) > 10
    assert not [each for each in addresses if not (getattr(each, "ipv4_mapped", None) or each).is_loopback]
    assert not any("dashboard.py" in command_of(each) for each in processes(server))


def test_limits_and_metrics_cover_both_and_clients_that_hang_up_free_their_blocks(server):
    with ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}))
        server.wait_until(running=4, waiting=2)
        assert server.metric("inflight_kv_cache_blocks_used") >= 4
        server.refusal(COMPLETIONS, 429, prompt="One more")
        assert server.http.get("/admin/scheduler").json()["replicas"] == 2
    server.wait_until_idle()


def test_the_dashboard_adds_up_the_replicas(page, server):
    page.goto(server.url + "/dashboard")
    sign_in(page, "key")
    with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}):
        expect(page.locator("#tiles")).to_contain_text("1 of 4")
        expect(page.locator("#mix rect[fill*=generation]").first).to_be_attached()
    server.wait_until_idle()


def test_many_prompts_run_on_both(server):
    with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"prompt": ["Same " * 50] * 4, "stream": True}):
        server.wait_until(running=4)
    server.wait_until_idle()


def test_conversations_return_to_their_caches(server):
    def talk(topic):
        messages, earlier = [], 0
        for _ in range(3):
            messages.append({"role": "user", "content": f"{topic} " * 60})
            answer = server.post(CHAT, messages=messages, max_tokens=3)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > earlier - 16
            earlier = answer["usage"]["prompt_tokens"]
            messages.append(answer["choices"][0]["message"])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(talk, ["cats", "dogs", "owls", "bees"]))


def test_a_faulty_grammar_is_the_callers_error(server):
    assert server.refusal(COMPLETIONS, prompt="Go", structured_outputs={"regex": "("})["code"] == "invalid_schema"


def test_a_killed_replica_loses_only_begun_streams_and_returns(server):
    short = ENDLESS | {"max_tokens": 300}
    steps = server.metric("inflight_steps_total")
    with ExitStack() as clients, ThreadPoolExecutor() as threads:

        def stream(body):
            reply = clients.enter_context(server.http.stream("POST", COMPLETIONS, json=body | {"stream": True}))
            return reply.iter_lines()

        def ending(lines):
            return [event for event in events_of("\n".join(lines)) if event != "[DONE]"][-1]

        begun = [stream(short), stream(short)]  # one on each
        for lines in begun:
            next(lines)
        whole = [threads.submit(server.post, COMPLETIONS, **short) for _ in range(2)]
        server.wait_until(running=4)
        waiting = [stream(ENDLESS | {"max_tokens": 5}) for _ in range(2)]
        server.wait_until(running=4, waiting=2)
        engines(server)[0].parent().kill()
        assert sorted("error" in ending(lines) for lines in begun) == [False, True]
        assert [ending(lines)["choices"][0]["finish_reason"] for lines in waiting] == ["length"] * 2
        first, second = (each.result() for each in whole)
        assert first["choices"] == second["choices"] and first["usage"]["completion_tokens"] == 300
    assert server.metric("inflight_steps_total") > steps + 300
    wait_for_both(server)


@pytest.mark.slow
def test_without_any_replica_the_server_says_so_until_they_return_with_the_settings_in_force(server):
    server.http.put("/admin/scheduler", json={"max_num_tokens": 77})
    for engine in engines(server):
        engine.kill()
    wait_for(lambda: server.http.get("/health").status_code == 503)
    assert "No replica" in server.refusal(COMPLETIONS, 503, prompt="Go")["message"]
    wait_for_both(server)
    assert server.http.get("/admin/scheduler").json()["max_num_tokens"] == 77
    assert server.post(COMPLETIONS, prompt="Go", structured_outputs={"regex": "a+"}, max_tokens=2)["choices"]


@pytest.mark.slow
def test_a_suspended_engine_is_replaced(server):
    stuck = engines(server)[0]
    stuck.suspend()
    wait_for(lambda: not command_of(stuck))
    wait_for_both(server)


def test_sigterm_to_every_process_lets_streams_finish_and_leaves_no_process(server):
    """It ends the shared server, so it comes last."""
    started = processes(server)
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(server.stream, COMPLETIONS, **ENDLESS | {"max_tokens": 300}) for _ in range(2)]
        server.wait_until(running=2)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert [each.result()[-1] for each in streams] == ["[DONE]"] * 2
    assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(command_of, started)))
