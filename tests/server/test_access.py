"""Who may do what."""

import hmac
import json
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest
from starlette.testclient import TestClient

from inflight import InflightError
from inflight.server.app import App
from inflight.server.common.bodies import QueuedBody
from inflight.server.common.service import Service
from inflight.server.http import Caller, Route
from inflight.server.settings import ServerSettings
from tests.server.support import CHAT, COMPLETIONS, HELLO, saying

BODY = {"prompt": "Go", "max_tokens": 1}
CHANGES = [("PUT", "/admin/scheduler"), ("POST", "/reset_prefix_cache")]


def bearing(key):
    return {"authorization": f"Bearer {key}"}


def guarded(on_loopback=True, **settings):
    """The guard before routes that do nothing, so that no test need listen beyond loopback."""
    routes = [Route(method, "/{path:path}", AsyncMock(return_value={})) for method in ("GET", "POST", "PUT")]
    return TestClient(App(routes, Mock(settings=ServerSettings(**settings)), on_loopback), base_url="http://localhost")


def test_the_server_listens_only_on_loopback_and_holds_no_connection_to_elsewhere(paced):
    frontend = psutil.Process(paced.process.pid).net_connections("tcp")
    assert [each.laddr.ip for each in frontend if each.status == "LISTEN"] == ["127.0.0.1"]
    assert all(each.status != "LISTEN" for each in paced.engine.net_connections("tcp"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "evil.example"}, 403),
        ({"host": "localhost.evil.example:8000", "origin": "http://localhost.evil.example:8000"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": ""}, 415),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "[::1]:9", "content-type": "Application/JSON; charset=utf-8"}, 200),
    ],
)
def test_a_web_page_cannot_drive_the_server(paced, headers, status):
    reply = paced.http.post(
        COMPLETIONS, content=json.dumps(BODY), headers={"content-type": "application/json"} | headers
    )
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_only_named_origins_and_hosts_are_let_in(paced, keyed):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    assert paced.http.options(CHAT, headers=asking).status_code == 403
    assert paced.http.post("/reset_prefix_cache", headers=asking).status_code == 403
    assert keyed.http.options(CHAT, headers=asking).headers["access-control-allow-origin"] == "https://app.example"
    headers = {"origin": "https://app.example", "host": "llm.example"}
    assert keyed.http.post(COMPLETIONS, json=BODY, headers=headers).status_code == 200


def test_every_route_but_health_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 10
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/added/later"), ("get", "/health/x")]:
        for key in ("", "Bearer secret", "Bearer secret-one-more", "Basic secret-one"):
            reply = keyed.http.request(method, path, headers={"authorization": key})
            assert reply.status_code == (200 if path == "/health" else 401)


def test_a_key_saved_with_a_line_ending_works():
    client = guarded(api_key=("a\r\n",), admin_key="b\n")
    assert client.get("/", headers=bearing("a")).status_code == 200
    assert client.post("/reset_prefix_cache", headers=bearing("b")).status_code == 200


def test_every_key_is_compared_and_in_constant_time(monkeypatch):
    compare = Mock(wraps=hmac.compare_digest)
    monkeypatch.setattr(hmac, "compare_digest", compare)
    assert guarded(api_key=("a", "longer")).get("/", headers=bearing("a")).status_code == 200
    assert [tuple(map(len, call.args)) for call in compare.call_args_list] == [(32, 32)] * 2


def test_an_empty_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("INFLIGHT_API_KEY", "")
    with pytest.raises(InflightError, match="A key is empty"):
        ServerSettings()
    assert ServerSettings(api_key="given").api_key == ("given",)


def test_each_key_and_salt_has_its_own_prefix_cache(keyed):
    def cached(key, **options):
        body = {"prompt": list(range(500, 700)), "max_tokens": 1, **options}
        usage = keyed.http.post(COMPLETIONS, json=body, headers=bearing(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("secret-one") == cached("secret-two") == cached("secret-one", cache_salt="x") == 0
    assert cached("secret-two", cache_salt="x") == cached("secret-two", cache_salt="key-0") == 0
    assert cached("secret-one") == cached("secret-one", cache_salt="x") > 0


@pytest.mark.parametrize(("method", "path"), CHANGES)
def test_changing_the_server_needs_the_admin_key_once_it_has_keys(keyed, method, path):
    assert keyed.http.request(method, path, json={}).status_code == 403
    assert keyed.http.request(method, path, json={}, headers=bearing("secret-admin")).status_code == 200
    assert guarded(api_key=("a",)).request(method, path, headers=bearing("a")).status_code == 403


@pytest.mark.parametrize(("method", "path"), CHANGES)
def test_changing_the_server_needs_the_admin_key_beyond_loopback(method, path):
    assert guarded(on_loopback=False).request(method, path).status_code == 403
    assert guarded(False, admin_key="a").request(method, path, headers=bearing("a")).status_code == 200


def test_beyond_loopback_any_host_is_served_but_not_its_pages():
    client, host = guarded(on_loopback=False), {"host": "service.example"}
    assert client.post("/", headers=host).status_code == 200
    assert client.post("/", headers=host | {"origin": "http://service.example"}).status_code == 403


def test_a_policy_is_never_loaded_by_path_over_http(paced, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for policy in (f"{tmp_path}/mine.py:Mine", f"{tmp_path}/mine.py", "os:getcwd", ["a"]):
        assert paced.http.put("/admin/scheduler", json={"policy": policy}).status_code == 400
    assert not (tmp_path / "ran").exists()


def test_logs_and_metrics_hold_no_prompts_and_no_keys(keyed, paced):
    private = {"messages": [{"role": "user", "content": "secret"}], "user": "secret", "cache_salt": "secret"}
    for server in (keyed, paced):
        server.post(CHAT, **private, stop="secrets", **saying("secret"))
        server.refusal(CHAT, **private, structured_outputs={"regex": "secret("})
        server.http.get("/secret?key=secret")
        server.wait_until_idle()
        assert "secret" not in server.log() + json.dumps(server.steps()) + server.http.get("/metrics").text


def test_no_url_is_fetched_for_a_request(paced):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x"
        paced.refusal(CHAT, messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        paced.refusal(CHAT, messages=HELLO, structured_outputs={"json": {"$ref": url}})
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert httpx.get(paced.url + "/docs", trust_env=False).status_code == 404  # its scripts would come from elsewhere


@pytest.mark.parametrize(("keys", "tenants"), [((), 3), (("a",), 3), (("a", "b"), 1)])
def test_user_names_the_tenant_unless_keys_tell_callers_apart(keys, tenants):
    service, caller = SimpleNamespace(settings=ServerSettings(api_key=keys)), Caller("", "key-0" * bool(keys), 0)
    options = [Service.request_options(service, QueuedBody(user=user), caller, "") for user in ("ann", "bo", "")]
    assert len({each.tenant for each in options}) == tenants and len({each.cache_salt for each in options}) == 1
