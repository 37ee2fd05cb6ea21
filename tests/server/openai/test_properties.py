"""The four properties, over generated requests to a server whose cache is small enough to force pauses."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from benchmarks import soak, structured
from inflight.server.openai.routes import VIEWS
from tests.server.support import CHAT, CITY, COMPLETIONS, RESPONSES, WEATHER, Server, joined, saying, wait_for

TEXT = st.text("ab 🦜é\n<", min_size=1, max_size=12)
OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 9), "max_tokens": st.integers(1, 24)},
    optional={
        "n": st.integers(1, 3),
        "temperature": st.sampled_from([0, 0.5, 2]),
        "top_k": st.integers(1, 50),
        "top_p": st.floats(0, 1),
        "stop": st.lists(st.text("aeb 🦜", max_size=2), max_size=3),
        "min_tokens": st.just(1),
        "frequency_penalty": st.floats(-2, 2),
        "logprobs": st.just(1),
        "logit_bias": st.dictionaries(st.integers(100, 260), st.floats(5, 15), max_size=4),  # parts of characters
    },
)
CONSTRAINT = st.just({}) | TEXT.map(saying) | st.just({"structured_outputs": {"json": CITY}})
TOOLS = st.sampled_from([{}, {}, {"tools": [WEATHER]}, {"tools": [WEATHER], "tool_choice": "required"}])


@st.composite
def requests(draw):
    text, body = "Say it. " * draw(st.sampled_from([0, 30])) + draw(TEXT), draw(OPTIONS) | draw(CONSTRAINT)
    if draw(st.booleans()):
        return COMPLETIONS, body | {"prompt": text, "echo": draw(st.booleans())}
    return CHAT, body | draw(TOOLS) | {"messages": [{"role": "user", "content": text}]}


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@examples(30)
@given(request_=requests())
def test_the_streamed_answer_joined_equals_the_unstreamed_one(tiny, request_):
    path, body = request_
    *chunks, totals, _ = tiny.stream(path, **body, stream_options={"include_usage": True})
    whole = tiny.post(path, **body)
    assert joined(chunks) == joined([whole])
    assert totals["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


@examples(8)
@given(text=TEXT, options=OPTIONS, constraint=CONSTRAINT)
def test_a_response_is_the_same_streamed_unstreamed_and_as_a_chat(tiny, text, options, constraint):
    body = options | constraint | {"n": 1, "max_output_tokens": options["max_tokens"]}
    body.pop("logprobs", None)
    deltas = [each["delta"] for each in tiny.stream(RESPONSES, input=text, **body) if "delta" in each]
    whole = tiny.post(RESPONSES, input=text, **body)["output"][0]["content"][0]["text"]
    assert (
        "".join(deltas)
        == whole
        == joined([tiny.post(CHAT, messages=[{"role": "user", "content": text}], **body)])[0]["text"]
    )


@examples(6)
@given(
    batch=st.lists(requests(), min_size=5, max_size=8),
    policy=st.sampled_from(["max-utilization", "balanced", "prefill-first", "fair", "cache-aware"]),
    chunking=st.sampled_from(["fcfs", "equal"]),
    max_num_tokens=st.integers(8, 64),
)
def test_an_answer_depends_on_neither_scheduling_nor_company(tiny, batch, policy, chunking, max_num_tokens):
    def answer(request_):
        return joined([tiny.post(request_[0], **request_[1])])

    tiny.http.post("/reset_prefix_cache")
    alone, before = list(map(answer, batch)), tiny.http.get("/admin/scheduler").json()
    changes = {"policy": policy, "chunking": chunking, "max_num_tokens": max_num_tokens}
    tiny.http.put("/admin/scheduler", json=changes).raise_for_status()
    try:
        with ThreadPoolExecutor(len(batch)) as pool:
            assert list(pool.map(answer, batch)) == alone
    finally:
        tiny.http.put("/admin/scheduler", json={name: before[name] for name in changes})


def test_an_answer_does_not_depend_on_speculation(tiny):
    @examples(20)
    @given(request_=requests(), repetitive=st.sampled_from([{}, {"logit_bias": {1000: 20, 1001: 19}}]))
    def check(request_, repetitive):
        path, body = request_[0], request_[1] | repetitive
        assert joined(speculating.stream(path, **body)[:-1]) == joined([tiny.post(path, **body)])

    with Server(tiny.model, "--dtype", "float32", "--speculate", "ngram") as speculating:
        check()
        assert speculating.metric("inflight_accepted_draft_tokens_total") > 0


@examples(8)
@given(batch=st.lists(st.tuples(requests(), st.booleans(), st.sampled_from([0, 1, 3, 999])), min_size=4, max_size=10))
def test_every_request_ends_and_frees_its_blocks(tiny, batch):
    def is_settled():
        return {each["id"] for each in tiny.logged("arrived")} == {each["id"] for each in tiny.logged("finished")}

    sent = [(tiny.send(path, stream=stream, **body), reads) for (path, body), stream, reads in batch]
    for connection, reads in sent:
        with connection:
            for _ in range(reads):
                connection.recv(4096)
    wait_for(is_settled)
    tiny.wait_until_idle()


LENGTHS = {"max_tokens", "max_output_tokens", "max_completion_tokens", "n"}  # valid junk here would only be slow
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "1", "name"]), inner),
    max_leaves=4,
)


@examples(150)
@given(data=st.data(), path=st.sampled_from([CHAT, COMPLETIONS, RESPONSES]))
def test_no_request_fails_or_changes_another(tiny, witness, data, path):
    fields = st.sampled_from(sorted(VIEWS[path].body_type.model_fields.keys() - LENGTHS))
    body = {"prompt": "Go"} if path == COMPLETIONS else {"input": "Go", "messages": [{"role": "user", "content": "Go"}]}
    body |= {"max_tokens": 2, "max_output_tokens": 2} | data.draw(st.dictionaries(fields, JUNK, min_size=1, max_size=2))
    reply = tiny.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
    assert reply.status_code in (200, 400, 404) and '"server_error"' not in reply.text


@pytest.fixture
def witness(tiny):
    """Repeats one request all the while, and at the end checks that its answer never changed."""

    def watch():
        while not done.is_set():
            answers.append(tiny.post(COMPLETIONS, **body)["choices"])

    body, done = {"prompt": "Go", "seed": 0, "logprobs": 0, "max_tokens": 8}, threading.Event()
    answers = [tiny.post(COMPLETIONS, **body)["choices"]]
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        yield
        done.set()
        watching.result()
    assert len(answers) > 1 and answers == answers[:1] * len(answers)


def test_a_short_soak(tiny):
    result = asyncio.run(soak.soak(tiny.url, seconds=3, kinds=10))
    assert (result["wrong"], result["failed"], result["blocks_used"]) == (0, 0, 0)
    assert result["right"] and result["hung_up"]


def test_sampled_answers_fit_their_schemas(tiny):
    result = asyncio.run(structured.main("validity", tiny.url, samples=1))
    assert "invalid" not in result and result["valid"] > 10
