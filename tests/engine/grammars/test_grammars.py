"""A grammar is untrusted work: whatever it does, only its own request fails, and no finished answer breaks it."""

import json
import random
import signal

import jsonschema
import psutil
import pytest

from inflight import LLM, RequestError, SamplingParams
from inflight.engine.grammars import pool
from inflight.engine.grammars.messages import LookAhead
from inflight.errors import EngineError
from tests.engine.drafters.support import draft_at_random
from tests.server.support import wait_for
from tests.support import chain_of_references

NUMBERS = [0, 1, -7, 0.1, 2.5, 1e-7, 99, 10**9, 10**15 + 1, 2**53 - 1, 1 - 2**53] * 4
NUMBERS += [2**53, 2**53 + 1, 10**18, -(10**18), 2**63 - 1, 10**30, 1e300]
TEXTS = ["", "a", "<|im_end|>", "a<|im_start|>b", "<repo_name>", 'q"\\', "\n\t", "é", "e\u0301", "😀", "\x7f", "\u2028"]
PATTERNS = [
    *("^a{2,3}$", "b", r"^\d\d$", r"^\w{2}$", r"^\s\S$", "^(a|b$)", "^a|b$", "^.$", '^["\\\\]$', "^[^a]$", "(?i)^k$"),
    *(r"^<\|im_end\|>$", r"^\u00e9$", r"^\w\D$", "^(?=a)", r"(a)\1", "^$", "^a$b", r"^\bx", "[", "^😀{2}$", r"^\n$"),
]


@pytest.fixture(scope="module")
def llm(tiny_chat_model):
    with LLM(tiny_chat_model, dtype="float32") as llm:
        yield llm


def grammar_processes(llm):
    return psutil.Process(llm._grammars.start().process.pid).children()


def random_value(rng):
    return rng.choice([*NUMBERS, *TEXTS, None, True, [rng.choice(NUMBERS)], {rng.choice(TEXTS): rng.choice(NUMBERS)}])


def random_schema(rng, depth=0):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if rng.random() < 0.35}

    def inner():
        return random_schema(rng, depth + 1)

    match rng.randrange(9 if depth < 2 else 5):
        case 0:
            return {"enum": [random_value(rng) for _ in range(rng.randint(1, 3))]}
        case 1:
            return {"const": random_value(rng)}
        case 2:
            names = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
            bounds = some(**{name: rng.choice(NUMBERS) for name in names}, multipleOf=rng.choice([2, 7, 0.5, 10**9]))
            return {"type": rng.choice(["integer", "number"]), **bounds}
        case 3:
            return {"type": "string", "pattern": rng.choice(PATTERNS), **some(minLength=2, maxLength=3)}
        case 4:
            return {"$ref": rng.choice(["#/$defs/a", "#/$defs/a", "#/$defs/b~1c", "#"]), **some(minimum=1)}
        case 5:
            return {"type": "array", "items": inner(), "maxItems": 2, **some(minItems=1, prefixItems=[inner()])}
        case 6 | 7:
            fields = {rng.choice(TEXTS): inner() for _ in range(2)}
            return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        case _:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}


def test_each_schema_is_refused_or_its_finished_answers_validate(llm):
    closing = {token: 9 for text in '"]},' for token in llm.front.tokenizer.encode(text)} | {2: 3}
    refused = valid = 0
    for seed in range(300):
        rng = random.Random(seed)
        schema = random_schema(rng) | {"$defs": {"a": random_schema(rng, 1), "b/c": random_schema(rng, 2)}}
        params = SamplingParams(json_schema=schema, n=3, seed=seed, max_tokens=48, logit_bias=closing)
        try:
            answers = llm.generate("Hi", params)
        except RequestError:
            refused += 1
            continue
        for answer in answers:
            if answer.finish_reason == "stop":
                assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(answer.text)), (schema, answer.text)
                valid += 1
    assert refused > 30 and valid > 300


@pytest.mark.parametrize(
    ("asking", "seconds", "cause"),
    [
        ({"json_schema": chain_of_references(2500)}, 10, "nested too deeply"),
        ({"regex": "a?" * 50_000}, 10, "over 256 MiB"),
        ({"regex": "a?" * 50_000}, 0.01, "over 0.01 s"),
    ],
)
def test_a_grammar_that_crashes_or_never_compiles_fails_alone(llm, monkeypatch, asking, seconds, cause):
    monkeypatch.setattr(pool, "THOROUGH", pool.THOROUGH._replace(seconds=seconds))
    monkeypatch.setattr(pool, "COMPILING_AT_ONCE", {pool.QUICK: 2, pool.THOROUGH: 1})
    llm._grammars.close()
    neighbour = llm.stream("Hi", SamplingParams(regex="[a-z]{40}"))
    text = next(neighbour).text
    with pytest.raises(RequestError, match=cause):
        llm.generate("Hi", SamplingParams(**asking))
    assert len(text + "".join(delta.text for delta in neighbour)) == 40
    monkeypatch.undo()
    llm._grammars.close()


@pytest.mark.parametrize("bound", [{"maximum": 2**63 - 1}, {"exclusiveMaximum": 10**18}, {"maximum": 2**64 - 1}])
def test_the_bounds_of_64_bit_types_are_kept(llm, bound):
    schema = {"type": "integer", "minimum": 0, **bound}
    nines = {llm.front.tokenizer.encode("9")[0]: 100, 2: -100}
    jsonschema.validate(int(llm.generate("Hi", SamplingParams(json_schema=schema, logit_bias=nines))[0].text), schema)


def test_a_large_integer_is_refused_wherever_a_reference_finds_it(llm):
    schema = {"$ref": "#/components/schemas/Id", "components": {"schemas": {"Id": {"enum": [1234567890123456789]}}}}
    with pytest.raises(RequestError, match="2\\^53"):
        llm.generate("Hi", SamplingParams(json_schema=schema))


@pytest.mark.parametrize("schema", [{"const": "word " * 40_000}, {"enum": [f"v{at:07}" for at in range(18_000)]}])
def test_the_engines_own_process_does_no_work_for_a_large_grammar(llm, monkeypatch, schema):
    monkeypatch.setattr("llguidance.LLMatcher", None)
    assert len(llm.generate("Hi", SamplingParams(json_schema=schema, n=4, max_tokens=3))) == 4


def test_steps_go_on_while_a_mask_is_late_and_the_answer_is_the_same(llm):
    llm._grammars.close()
    params = SamplingParams(regex="[a-z ]{60}", seed=1, frequency_penalty=1)
    (expected,) = llm.generate("Hi", params)
    (process,) = grammar_processes(llm)
    stream = llm.stream("Hi", params)
    first = next(stream)
    process.suspend()
    assert len(llm.generate("Hi", SamplingParams(max_tokens=30, ignore_eos=True))[0].token_ids) == 30
    process.resume()
    *middle, last = stream
    assert [token for delta in (first, *middle, last) for token in delta.token_ids] == expected.token_ids
    assert last.timings.waited_for["grammar"] > 0


@pytest.fixture(scope="module")
def drafting(tiny_chat_model):
    """The model drafts for itself, knowing nothing of the grammar."""
    with LLM(tiny_chat_model, dtype="float32", speculate=tiny_chat_model) as llm:
        yield llm


@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_under_a_grammar_are_accepted_and_change_no_answer(llm, drafting, monkeypatch, depth):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(pool, "SLOW_SECONDS", 5)
    monkeypatch.setattr(pool, "LATE_SECONDS", 10)
    monkeypatch.setattr(drafting.loop.runner, "depth", depth)
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 60}}, "required": ["a"]}
    params = [
        SamplingParams(**rule, max_tokens=24, temperature=temperature, seed=1)
        for rule in ({"regex": "([a-z ]{1,30}[0-9])+"}, {"json_schema": schema})
        for temperature in (0, 0.3)
    ]
    before = drafting.loop.stats().accepted_draft_tokens
    ours, theirs = ([each.token_ids for each in it.generate(["Hi"] * 4, params)] for it in (drafting, llm))
    stats = drafting.loop.stats()
    assert ours == theirs and before + 5 < stats.accepted_draft_tokens < stats.draft_tokens


def test_steps_go_on_while_the_masks_for_drafts_are_late(llm, drafting, monkeypatch):
    draft_at_random(monkeypatch)
    params, send, stopped = SamplingParams(regex="[a-z ]{60}", seed=1), pool.GrammarPool._send, []

    def stop_before_looking_ahead(self, grammar, message):
        if isinstance(message, LookAhead) and not stopped:
            stopped.extend(grammar_processes(drafting))
            stopped[0].suspend()
        send(self, grammar, message)

    drafting._grammars.close()
    monkeypatch.setattr(pool, "SLOW_SECONDS", 0.09)
    monkeypatch.setattr(pool.GrammarPool, "_send", stop_before_looking_ahead)
    stream = drafting.stream("Hi", params)
    first = next(stream)
    assert len(drafting.generate("Hi", SamplingParams(max_tokens=30, ignore_eos=True))[0].token_ids) == 30
    stopped[0].resume()
    tokens = [token for delta in (first, *stream) for token in delta.token_ids]
    assert tokens == llm.generate("Hi", params)[0].token_ids


def test_a_process_that_dies_fails_only_its_grammar_and_a_lost_fork_server_is_replaced(llm):
    llm._grammars.close()
    doomed = llm.stream("Hi", SamplingParams(regex="[a-z]{400}"))
    next(doomed)
    (process,) = grammar_processes(llm)
    process.send_signal(signal.SIGKILL)
    with pytest.raises(EngineError, match="killed"):
        list(doomed)
    for _ in range(2):  # the second time, the process that was kept for it has been killed
        assert llm.generate("Hi", SamplingParams(regex="no"))[0].text == "no"
        for process in grammar_processes(llm):
            process.kill()
            wait_for(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)
    server = llm._grammars.start().process
    server.kill()
    server.wait()
    assert llm.generate("Hi", SamplingParams(regex="yes"))[0].text == "yes"


def test_more_grammars_than_may_have_processes_take_turns(llm, monkeypatch):
    monkeypatch.setattr(pool, "MAX_PROCESSES", 3)
    answers = llm.generate(["Hi"] * 12, [SamplingParams(json_schema={"const": at}) for at in range(12)])
    assert [each.text for each in answers] == list(map(str, range(12)))
    assert len(llm._grammars._alive) <= 3
