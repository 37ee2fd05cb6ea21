"""The one way in: routing, and the one path for errors."""

from unittest.mock import Mock, call

import pytest
from starlette.testclient import TestClient

from inflight.server.app import App
from inflight.server.http import Route, error_response
from inflight.server.settings import ServerSettings


async def broken(request):
    raise KeyError("another client's prompt")


def own_shape(error):
    return error_response(error, {"problem": str(error)})


@pytest.fixture
def service():
    return Mock(settings=ServerSettings(api_key=("a",)))


@pytest.fixture
def client(service):
    routes = [Route("GET", "/usual", broken), Route("POST", "/own", broken, on_error=own_shape)]
    return TestClient(App(routes, service, True), base_url="http://localhost", headers={"authorization": "Bearer a"})


def test_an_unexpected_exception_on_any_route_is_a_counted_500_that_does_not_quote_it(client, service):
    reply = client.get("/usual")
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "prompt" not in reply.text and reply.headers["x-request-id"]
    assert service.metrics.responded.call_args_list == [call(500)]


@pytest.mark.parametrize(("method", "key", "status"), [("POST", "a", 500), ("POST", "b", 401), ("GET", "a", 405)])
def test_a_route_chooses_the_body_of_every_error_at_its_path(client, method, key, status):
    reply = client.request(method, "/own", headers={"authorization": f"Bearer {key}"})
    assert (reply.status_code, list(reply.json())) == (status, ["problem"])


def test_head_a_trailing_slash_and_a_wrong_method_or_path_get_their_usual_answers(paced):
    assert paced.http.head("/health").status_code == 200
    assert paced.http.get("/health/", follow_redirects=True).json() == {"status": "ok"}
    assert paced.http.post("/admin/scheduler").headers["allow"] == "GET, HEAD, PUT"
    assert "/openapi.json" in paced.refusal("/nowhere", 404)["message"]
