"""What clients rely on, and how bad requests are refused."""

import json
import re
import socket

import pytest

from tests.server.support import CHAT, CITY, COMPLETIONS, HELLO, RESPONSES, read_to_end, saying, wait_for

JSON = {"content-type": "application/json"}


def test_a_stream_has_the_role_with_the_first_token_one_finish_the_totals_and_done(paced):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, totals, done = paced.stream(CHAT, messages=HELLO, max_completion_tokens=6, n=2, stream_options=options)
    for index in range(2):
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert choices[0]["delta"]["content"]
        assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(set(counts)) and counts[-1] == totals["usage"]["completion_tokens"] == 12
    assert totals["choices"] == [] and done == "[DONE]"
    assert totals["timings"].keys() == {"queue_ms", "context_ms", "generation_ms", "waited_for"}
    assert "timings" in paced.stream(CHAT, messages=HELLO, max_tokens=2)[-2]


def test_the_request_id_is_echoed_and_logged_and_may_repeat(paced):
    connections = [paced.send(COMPLETIONS, request_id="twin", prompt="Go", max_tokens=50) for _ in range(2)]
    replies = [read_to_end(each).partition(b"\r\n\r\n") for each in connections]
    answers = [json.loads(body) for _, _, body in replies]
    assert all(b"x-request-id: twin" in head for head, _, _ in replies)
    assert [answer["usage"]["completion_tokens"] for answer in answers] == [50, 50]
    tags = [each["tags"] for each in paced.logged("arrived") if each["tags"]["request_id"] == "twin"]
    assert {each["answer_id"] for each in tags} == {answer["id"] for answer in answers} and len(tags) == 2
    assert paced.http.get("/nowhere").headers["x-request-id"]


def test_unknown_keys_nulls_and_empty_lists_are_ignored_at_any_depth(paced):
    plain = [{"role": "system", "content": "Be brief"}, *HELLO, {"role": "assistant", "content": ""}, *HELLO]
    noisy = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief", "cache_control": {}}], "name": None},
        {"role": "user", "content": "Hello", "novel": 1},
        {"role": "assistant", "content": None, "tool_calls": [], "audio": None, "function_call": None},
        *HELLO,
    ]
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "tool_choice", "response_format", "seed", "user"])
    extras = {"tools": [], "novel": {"a": None}, "stream_options": {"include_usage": None}, "logit_bias": {"5": None}}
    answer = paced.post(CHAT, messages=noisy, max_tokens=3, **nulls, **extras)
    assert answer["choices"] == paced.post(CHAT, messages=plain, max_tokens=3)["choices"]
    assert paced.post("/tokenize", messages=noisy) == paced.post("/tokenize", messages=plain)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
OBJECT, TEXT_TOOL = {"type": "json_object"}, {"function": {"name": "say", "parameters": {"type": "string"}}}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE | {"type": None}]}]}, "image_url"),
        (CHAT, {"messages": HELLO, "tools": [TEXT_TOOL], "tool_choice": "required"}, "type object"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": CITY}}, ".schema"),
        (CHAT, {"messages": HELLO, "response_format": {"json_schema": {"schema": CITY}}}, "type json_schema"),
        (RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_schema", "json_schema": {}}}}, "format.schema"),
        (RESPONSES, {"input": "Hi", "text": {"format": OBJECT}, "structured_outputs": {"json": CITY}}, "only one"),
        (CHAT, {"messages": HELLO, "response_format": OBJECT, "structured_outputs": {"json": CITY}}, "only one"),
        (CHAT, {"messages": HELLO, "structured_outputs": {"regex": "a", "choice": ["b"]}}, "only one"),
        (CHAT, {"messages": HELLO, "structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"messages": HELLO, "structured_outputs": {"json": "[" * 50_000}}, "schema is not valid JSON"),
        (CHAT, {"messages": HELLO, "structured_outputs": {"json": r'{"const": "\ud800"}'}}, "schema is not valid JSON"),
        (CHAT, {"messages": HELLO, "modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"messages": HELLO, "functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "custom", "custom": {}}]}, "custom"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, "tools"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "wizard"),
        (CHAT, {"messages": []}, "messages is an empty list"),
        (CHAT, {"messages": HELLO, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": HELLO, "min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [[1], []]}, "empty"),
        (COMPLETIONS, {"prompt": [49152]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [1, -1]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [1, 2.5]}, "float"),
        (COMPLETIONS, {"prompt": [True]}, "bool"),
        (COMPLETIONS, {"prompt": {"a": 1}}, "prompt"),
        (COMPLETIONS, {"prompt": "Go", "logit_bias": {"49152": 1}}, "logit_bias"),
        (COMPLETIONS, {"prompt": "Go", "logit_bias": {"word": 1}}, "logit_bias"),
        (COMPLETIONS, {"prompt": "Go", "stop_token_ids": [10**20]}, "stop_token_ids"),
        (COMPLETIONS, {"prompt": "Go", "temperature": -1}, "temperature"),
        (COMPLETIONS, {"prompt": "Go", "temperature": "NaN"}, "temperature"),
        (COMPLETIONS, {"prompt": "Go", "n": 0}, "n must"),
        (COMPLETIONS, {"prompt": "Go", "suffix": "end"}, "suffix"),
        (COMPLETIONS, {"prompt": "Go", "best_of": 2}, "best_of"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "resend"),
        (RESPONSES, {"input": "Hi", "conversation": {"id": "conv_1"}}, "resend"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "resend"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "resend"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
        ("/tokenize", {}, "prompt"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_engine_never_sees_it(paced, path, body, named):
    before = len(paced.logged("arrived"))
    assert named in paced.refusal(path, **body, stream=True)["message"]
    assert len(paced.logged("arrived")) == before


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, "/tokenize", "/detokenize"])
@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "\\ud800"}', b"\xff", b"[" * 100_000],
    ids=lambda raw: repr(raw[:30]),
)
def test_broken_json_gets_400(paced, path, raw):
    reply = paced.http.post(path, content=raw, headers=JSON)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_saved_with_a_byte_order_mark_is_read(paced):
    assert paced.http.post(COMPLETIONS, content='{"prompt": "Go"}'.encode("utf-8-sig"), headers=JSON).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (COMPLETIONS, {"prompt": "Go", "n": 10**9}, "--max-n"),
        (COMPLETIONS, {"prompt": ["Go"] * 100_000}, "--max-prompts"),
        (COMPLETIONS, {"prompt": "Go", "stop": ["a"] * 100_000}, "--max-stops"),
        (COMPLETIONS, {"prompt": "Go", "stop": "a" * 100_000}, "--max-stop-length"),
        (
            COMPLETIONS,
            {"prompt": "Go", "structured_outputs": {"json": {"enum": ["a" * 300_000]}}},
            "--max-schema-bytes",
        ),
        (COMPLETIONS, {"prompt": "word " * 1_000_000}, "8192"),
        (CHAT, {"messages": HELLO * 20_000}, "10000"),
        (CHAT, {"messages": [{"role": "user", "content": [{}] * 100}] * 1000}, "50000"),
        (RESPONSES, {"input": "word " * 1_000_000}, "8192"),
        ("/tokenize", {"prompt": "word " * 1_000_000}, "the limit is"),
        ("/detokenize", {"tokens": [1] * 1_000_000}, "the limit is"),
    ],
)
def test_something_huge_is_refused_with_its_limit(paced, path, body, limit):
    assert limit in paced.refusal(path, **body)["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, "/tokenize", "/detokenize"])
def test_a_huge_body_is_refused_before_it_is_parsed(paced, path):
    for content in (b"x" * (9 << 20), iter([b"x" * (1 << 20)] * 9)):  # with its length, and chunked
        reply = paced.http.post(path, content=content, headers=JSON)
        assert reply.status_code == 413 and "--max-body-bytes" in reply.text


def test_endless_headers_are_cut_off(paced):
    with socket.create_connection(("127.0.0.1", paced.port), 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        for _ in range(100):
            connection.sendall(b"a" * (1 << 20))


def test_tokenizing_long_prompts_delays_no_other_request(paced):
    long = [paced.send("/tokenize", prompt="a b c d " * 60_000) for _ in range(8)]
    paced.post(COMPLETIONS, prompt="word " * 1000, max_tokens=1)
    for connection in long:
        connection.setblocking(False)
    with pytest.raises(BlockingIOError):
        for connection in long:
            connection.recv(1, socket.MSG_PEEK)
    for connection in long:
        connection.setblocking(True)
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")


def test_a_prompt_that_can_never_fit_the_cache_gets_the_error_that_clients_know(tiny):
    error = tiny.refusal(COMPLETIONS, prompt=[20] * 512, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 512")


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_max_tokens_is_cut_to_what_fits(tiny, max_tokens):
    answer = tiny.post(CHAT, messages=[{"role": "user", "content": "a " * 470}], max_tokens=max_tokens, ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (512, "length")


def test_models_are_listed_and_a_wrong_name_gets_404_with_the_right_ones(keyed):
    assert "first, second" in keyed.refusal(CHAT, 404, model="gpt-4", messages=HELLO)["message"]
    assert keyed.post(CHAT, model="second", messages=HELLO, max_tokens=1)["model"] == "second"
    listed = [(each.id, each.root, each.max_model_len) for each in keyed.openai.models.list()]
    assert listed == [("first", keyed.model, 512), ("second", keyed.model, 512)]
    assert keyed.openai.models.retrieve("first").id == "first"


def test_choices_differ_repeat_under_a_seed_and_share_the_prompt(tiny):
    hits = tiny.metric("inflight_prefix_cache_hit_tokens_total")
    body = {"prompt": list(range(3000, 3065)), "n": 4, "seed": 7, "max_tokens": 5, "ignore_eos": True}
    answer = tiny.post(COMPLETIONS, **body)
    assert tiny.metric("inflight_prefix_cache_hit_tokens_total") - hits == 3 * 64
    assert len({choice["text"] for choice in answer["choices"]}) == 4
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (65, 20)
    assert tiny.post(COMPLETIONS, **body)["choices"] == answer["choices"]


def test_more_sequences_than_seats_or_queue_come_back_in_order(paced):
    prompts = [f"Prompt {number}:" for number in range(5)]
    choices = paced.post(COMPLETIONS, prompt=prompts, n=3, echo=True, max_tokens=2)["choices"]
    assert [(each["index"], each["text"][:9]) for each in choices] == [(at, prompts[at // 3]) for at in range(15)]


@pytest.mark.parametrize("apart", [False, True])
def test_a_chunked_post_that_offers_h2c_is_read(paced, apart):
    body = json.dumps({"prompt": "Go", **saying("yes")}).encode()
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    )
    head += b"HTTP2-Settings: AAMAAABk\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with socket.create_connection(("127.0.0.1", paced.port), 60) as connection:
        for part in [head, chunked] if apart else [head + chunked]:
            connection.sendall(part)
            paced.http.get("/health")  # by now the server has read it
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        replies = read_to_end(connection)
    assert b'"text":"yes"' in replies and replies.count(b"200 OK") == 2


def test_the_tokenizer_routes_agree_with_the_tokenizer(keyed):
    tokens = keyed.post("/tokenize", prompt="a list of 🦜", add_special_tokens=False)
    assert tokens == {
        "count": len(tokens["tokens"]),
        "max_model_len": 512,
        "tokens": keyed.pieces.encode("a list of 🦜"),
    }
    assert keyed.post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "a list of 🦜"}
    info = keyed.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "</s>" and "[INST]" in info["chat_template"]


def test_the_openapi_document_defines_all_that_it_refers_to(paced):
    reply = paced.http.get("/openapi.json")
    named = set(re.findall(r"#/components/schemas/(\w+)", reply.text))
    assert "Message" in named and named <= reply.json()["components"]["schemas"].keys()


def test_metrics_count_what_was_served(paced):
    growth = {
        "inflight_time_to_first_token_seconds_count": 1,
        "inflight_time_per_output_token_seconds_count": 1,
        "inflight_request_latency_seconds_count": 1,
        "inflight_queue_time_seconds_count": 1,
        "inflight_batch_size_sum": 7,
        'inflight_step_tokens_sum{phase="context"}': 3,
        'inflight_step_tokens_sum{phase="generation"}': 6,
        "inflight_output_tokens_total": 7,
    }
    paced.wait_until_idle()
    before = {name: paced.metric(name) for name in growth}
    paced.post(COMPLETIONS, prompt=[20, 21, 22], max_tokens=7)
    assert {name: paced.metric(name) - before[name] for name in growth} == growth


def test_the_scheduler_can_be_read_and_changed_while_serving(paced):
    before = paced.http.get("/admin/scheduler").json()
    changes = {"policy": "prefill-first", "max_num_tokens": 16, "chunking": "off"}
    with paced.send(COMPLETIONS, prompt="Go", max_tokens=300) as connection:
        assert paced.http.put("/admin/scheduler", json=changes).json() == before | changes
        assert paced.refusal(COMPLETIONS, prompt=[20] * 17, stream=True)["code"] == "context_length_exceeded"
        for wrong in ({"policy": "fastest"}, {"polcy": "fair"}, {"max_batch_size": 0}, {"step_log": "log"}):
            assert paced.http.put("/admin/scheduler", json=wrong).status_code == 400
        assert paced.http.put("/admin/scheduler", json={name: before[name] for name in changes}).json() == before
        assert b'"completion_tokens":300' in read_to_end(connection)
    assert wait_for(lambda: paced.logged("reconfigured"))[0]["settings"]["policy"] == "prefill-first"


def test_the_prefix_cache_can_be_reset(paced):
    def cached():
        answer = paced.post(COMPLETIONS, prompt=list(range(5000, 5200)), max_tokens=1)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0 < cached()
    assert paced.http.post("/reset_prefix_cache").status_code == 200
    assert cached() == 0
