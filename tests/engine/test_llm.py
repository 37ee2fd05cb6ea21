import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from inflight import LLM, InflightError, RequestError, SamplingParams
from inflight.errors import EngineError
from tests.support import save_tiny_model

GREEDY = SamplingParams(max_tokens=8, temperature=0)


@pytest.fixture(scope="module")
def llm(tiny_chat_model):
    with LLM(tiny_chat_model, backend="reference", dtype="float32", max_num_tokens=32) as llm:
        yield llm


def test_generate_and_chat_match_transformers(llm, tiny_chat_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_chat_model)
    messages = [{"role": "user", "content": "Hello"}]
    prompts = ["Once upon a time", tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)]
    for prompt, result in zip(prompts, [*llm.generate(prompts[0], GREEDY), *llm.chat(messages, GREEDY)], strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given.input_ids.shape[1] :].tolist()
        assert (result.token_ids, result.text) == (expected, tokenizer.decode(expected))


def test_each_prompt_may_have_its_own_params_and_answers_come_in_order(llm):
    params = [SamplingParams(max_tokens=5, n=2), SamplingParams(max_tokens=1), SamplingParams(max_tokens=0)]
    results = llm.generate(["Hi", np.array([30, 31]), [32]], params)
    assert [(each.index, len(each.token_ids)) for each in results] == [(0, 5), (1, 5), (2, 1), (3, 0)]
    assert llm.generate([]) == []


def test_a_field_left_unset_follows_the_model(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}', encoding="utf-8-sig")
    llm = LLM(tmp_path, backend="reference", max_seq_len=12)
    given = [None, SamplingParams(seed=1), SamplingParams(temperature=0), SamplingParams(seed=1, top_k=0)]
    nothing, seeded, greedy, overridden = (llm.generate([5], params)[0].token_ids for params in given)
    assert nothing == seeded == greedy != overridden


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("params", [GREEDY, SamplingParams(max_tokens=2, logit_bias={5: 1})])
def test_an_overflow_at_an_earlier_position_fails_the_request(tmp_path, backend, params):
    model = save_tiny_model(tmp_path)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[16, 0] = 100
        model.model.layers[0].input_layernorm.weight[0] = 3e38
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, backend=backend) as llm:
        for prompt in ([20, 16], [16, 20, 21]):
            with pytest.raises(InflightError, match="not finite"):
                llm.generate(prompt, params)


def test_a_requests_own_fault_after_a_failed_step_is_still_its_own(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(llm.loop.runner, "launch", Mock(side_effect=MemoryError))
        llm.generate("Hi", GREEDY)
    requests_own = RequestError("It no longer fits.")
    monkeypatch.setattr(
        llm._grammars, "events", lambda: [(id, requests_own) for id in llm.loop._scheduler._roster.sequences]
    )
    with pytest.raises(RequestError, match="no longer fits"):
        llm.generate("Hi", GREEDY)


def test_a_stop_string_ends_the_sequence(llm):
    (whole,) = llm.generate("Hi", GREEDY)
    stop = whole.text[8:12]
    (cut,) = llm.generate("Hi", SamplingParams(temperature=0, stop=stop))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop") and cut.timings


def test_structured_output(llm):
    kinds = [{"json_schema": {"const": {"a": [1]}}}, {"regex": r"\d/\d"}, {"grammar": 'start: "yes" | "no"'}]
    by_schema, by_regex, by_grammar = llm.generate(["Hi"] * 3, [SamplingParams(**kind) for kind in kinds])
    assert json.loads(by_schema.text) == {"a": [1]} and by_regex.text[1] == "/" and by_grammar.text in ("yes", "no")


@pytest.mark.parametrize(("prompt", "params"), [("\ud800", GREEDY), ([], GREEDY), ("Hi", SamplingParams(regex="("))])
def test_a_bad_prompt_leaves_nothing_behind(llm, prompt, params):
    with pytest.raises(RequestError):
        llm.generate(["Good", prompt], [GREEDY, params])
    assert not llm.loop.has_work


@pytest.mark.parametrize("prompt", [None, b"Hi", {"role": "user"}, ["Hi", float("nan")]])
def test_what_is_no_prompt_is_refused_as_such(llm, prompt):
    with pytest.raises(RequestError, match="text or token ids"):
        llm.generate(prompt, GREEDY)


def test_prompts_may_come_from_a_generator_or_a_tensor(llm):
    expected = llm.generate([30, 31], GREEDY)[0].token_ids
    for prompts in (iter([[30, 31]]), torch.tensor([30, 31]), torch.tensor([[30, 31]])):
        assert [each.token_ids for each in llm.generate(prompts, GREEDY)] == [expected]


def test_misplaced_options_are_refused_and_never_dropped(llm):
    messages = [{"role": "user", "content": "Hello"}]
    for name, value in {"sampling_params": GREEDY, "max_tokens": 1, "tools": [{}]}.items():
        with pytest.raises(RequestError, match=name):
            llm.chat(messages, GREEDY, **{name: value})
    with pytest.raises(RequestError, match="SamplingParams"):
        llm.chat(messages, {"max_tokens": 1})
    assert llm.chat(messages, GREEDY, continue_final_message=True)


def test_a_failed_step_is_not_blamed_on_the_request(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(llm.loop.runner, "launch", Mock(side_effect=MemoryError))
        llm.generate("Hi", GREEDY)
    assert len(llm.generate("Hi", GREEDY)[0].token_ids) == 8


def press_ctrl_c(patch, owner, method, times=1):
    """At the end of each call of a method."""
    original = getattr(owner, method)

    def interrupted(*args, **options):
        result = original(*args, **options)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return result

    patch.setattr(owner, method, interrupted)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("place", ["loop.add", "loop.runner.launch", "loop._scheduler._pool.grow", "loop.step"])
def test_ctrl_c_aborts_its_call_and_changes_no_other_answer(llm, monkeypatch, ctrl_c, place):
    expected = llm.generate("Hi", GREEDY)[0].token_ids
    other = llm.stream("Hi", GREEDY)
    begun = [next(other)]
    owner, _, method = place.rpartition(".")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        press_ctrl_c(patch, attrgetter(owner)(llm), method)
        llm.generate("Once upon a time", GREEDY)
    assert [token for delta in (*begun, *other) for token in delta.token_ids] == expected
    assert not llm.loop.has_work and llm.loop.stats().blocks_used == 0


def test_a_second_ctrl_c_within_a_step_closes_the_llm(tiny_model, monkeypatch, ctrl_c):
    llm = LLM(tiny_model, step_time=0)
    press_ctrl_c(monkeypatch, llm.loop.runner, "launch", times=2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([5], GREEDY)
    with pytest.raises(InflightError, match="closed"):
        llm.generate([5], GREEDY)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_callers_torch_settings_change_nothing(tiny_model, dtype):
    def scores(llm):
        (answer,) = llm.generate(list(range(3, 99)), SamplingParams(max_tokens=3, temperature=0, logprobs=0))
        return [each.value for each in answer.logprobs]

    expected = scores(LLM(tiny_model))
    torch.set_default_dtype(dtype)
    try:
        with torch.inference_mode():
            llm = LLM(tiny_model)
            assert scores(llm) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert scores(llm) == expected


def test_a_forked_child_can_use_its_parents_llm_and_make_its_own(tiny_model):
    script = f"""
import multiprocessing
from inflight import LLM, SamplingParams

def answer(own):
    engine = LLM({tiny_model!r}) if own else llm
    return engine.generate(list(range(3, 99)), SamplingParams(max_tokens=4, temperature=0))[0].token_ids

llm = LLM({tiny_model!r})
expected = answer(False)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(answer, [False, True]).get(60) == [expected] * 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_fork_within_another_threads_step_raises_in_the_child(llm, monkeypatch):
    def launch(step):
        in_step.set()
        forked.wait()
        real(step)

    in_step, forked, real = threading.Event(), threading.Event(), llm.loop.runner.launch
    monkeypatch.setattr(llm.loop.runner, "launch", launch)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(llm.generate, "Hi", GREEDY)
        in_step.wait()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                llm.generate("Hi", GREEDY)
            finally:
                os._exit("forked" not in str(sys.exception()))
        forked.set()
        assert len(answer.result()[0].token_ids) == 8
    assert os.waitpid(child, 0)[1] == 0


def test_closing_a_stream_aborts_it(llm):
    stream = llm.stream("Hi", SamplingParams(ignore_eos=True))
    next(stream)
    stream.close()
    assert not llm.loop.has_work and llm.loop.stats().blocks_used == 0


def test_closing_lets_go_of_the_model(tiny_model, monkeypatch):
    with LLM(tiny_model, backend="reference") as llm:
        runner = weakref.ref(llm.loop.runner)
        llm.generate([5], GREEDY)
    monkeypatch.setattr(torch.cuda, "empty_cache", Mock())
    llm.close()
    assert runner() is None and torch.cuda.empty_cache.called
    with pytest.raises(InflightError, match="closed"):
        llm.generate([5])


def test_threads_get_their_own_answers(llm):
    prompts = [f"Number {number}" for number in range(6)]
    with ThreadPoolExecutor() as pool:
        together = [result.text for (result,) in pool.map(lambda prompt: llm.generate(prompt, GREEDY), prompts)]
    assert together == [result.text for result in llm.generate(prompts, GREEDY)]


def test_a_built_in_shape_takes_and_gives_token_ids():
    llm = LLM("llama-3.1-8b", random_weights=True, step_time=0.001)
    assert len(llm.generate([[1, 2, 3]], GREEDY)[0].token_ids) == 8
    with pytest.raises(RequestError, match="no tokenizer"):
        llm.generate("Hi")


def test_a_script_needs_no_main_guard_and_imports_no_web_framework(tmp_path):
    (tmp_path / "script.py").write_text("""
import asyncio, sys
from inflight import LLM, AsyncEngine, SamplingParams

async def main():
    async with AsyncEngine(**settings) as engine:
        print(sum([len(delta.token_ids) async for delta in engine.generate([1], SamplingParams(max_tokens=3))]))

settings = dict(model="llama-3.2-1b", random_weights=True, step_time=0.001)
print(len(LLM(**settings).generate([1], SamplingParams(max_tokens=2))[0].token_ids))
asyncio.run(main())
print(*sys.modules.keys() & {"starlette", "pydantic", "uvicorn", "llguidance", "torch"})
""")
    ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (ran.stdout.split(), ran.stderr) == (["2", "3"], "")
