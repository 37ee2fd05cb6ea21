import json
import random
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from inflight import InflightError, SamplingParams
from inflight.check.h100 import STEPS, THROUGHPUT
from inflight.cli.main import app
from inflight.engine.build import LoopSettings, build_loop
from inflight.engine.cost import fit
from inflight.engine.cost.fit import fit_costs
from inflight.engine.cost.model import GPUS, MEASURED, MEASURED_FP8, Costs, Profile, computed_profile, load_profile
from inflight.engine.cost.runner import CostRunner, VirtualClock
from inflight.engine.loop import Grammars, Loop
from inflight.models.config import load_config
from inflight.models.settings import ModelSettings
from inflight.scheduler.request import Request
from inflight.scheduler.step_time import Work
from tests.scheduler.harness import drain, run_rows, tokens_of
from tests.support import save_tiny_model


def made_by(folder, *arguments):
    result = CliRunner().invoke(app, ["profile", *map(str, arguments), "--out", str(folder / "made.json")])
    if result.exception:
        raise result.exception
    return load_profile(str(folder / "made.json"))


def test_a_computed_profile_agrees_with_the_arithmetic_of_llama_8b(tmp_path):
    shape = ("--model", "llama-3.1-8b", "--random-weights")
    profile = made_by(tmp_path, *shape, "--card", "3.0,798,80", "--efficiency", 1)
    assert profile.source == "computed"
    assert profile.costs.seconds(Work(generating=1)) == pytest.approx(15.01e9 / 3e12, rel=0.01)  # its weights' bytes
    assert profile.costs.generation_read == pytest.approx(128 * 1024 / 3e12)
    assert profile.costs.seconds(Work(context_tokens=8192)) == pytest.approx(8192 * 2 * 6.98e9 / 798e12, rel=0.01)


def test_a_computed_profile_has_the_efficiency_that_the_h100_had(tmp_path):
    shape, measured = ("--model", "llama-3.1-8b", "--random-weights"), asdict(MEASURED.costs)
    assert asdict(made_by(tmp_path, *shape, "--card", "h100").costs) == pytest.approx(measured)
    half = asdict(made_by(tmp_path, *shape, "--card", "1.675,989,80").costs)
    assert half == pytest.approx(measured | {name: 2 * measured[name] for name in ("weights", "generation_read")})


@pytest.mark.parametrize(("inputs", "outputs"), THROUGHPUT)
def test_the_default_profile_predicts_the_h100s_throughput(tmp_path, inputs, outputs):
    row = json.dumps({"prompt_tokens": inputs, "output_tokens": outputs}) + "\n"
    (path := tmp_path / "wave.jsonl").write_text(row * (475808 // 16 // -(-(inputs + outputs) // 16)))
    result = json.loads(CliRunner().invoke(app, ["simulate", str(path), "--max-batch-size", "2048", "--json"]).stdout)
    predicted = result["policies"]["balanced"]["output_tokens_per_s"]
    assert result["source"] == "fitted" and predicted == pytest.approx(
        THROUGHPUT[inputs, outputs][0].released, rel=0.07
    )


def test_fp8_halves_the_layers_and_the_cache_and_has_the_efficiency_that_the_h100_had(tmp_path):
    flags = (
        "--model",
        "llama-3.1-8b",
        "--random-weights",
        "--quantization",
        "fp8",
        "--kv-cache-dtype",
        "fp8",
        "--card",
    )
    ideal = made_by(tmp_path, *flags, "3.0,798,80", "--efficiency", 1)
    assert ideal.costs.weights == pytest.approx((6.98e9 + 2 * 0.525e9) / 3e12, rel=0.01)
    assert (ideal.token_bytes, ideal.costs.token) == (64 * 1024, pytest.approx(2 * 6.98e9 / 1596e12, rel=0.01))
    assert ideal.limits.kv_cache_tokens == pytest.approx(MEASURED_FP8.limits.kv_cache_tokens, rel=0.02)
    assert asdict(made_by(tmp_path, *flags, "h100").costs) == pytest.approx(asdict(MEASURED_FP8.costs))


def test_ranks_share_the_weights_and_the_cache_and_pay_for_their_sums(tmp_path):
    flags = ("--model", "llama-3.1-70b", "--random-weights", "--efficiency", 1, "--card")
    four = made_by(tmp_path, *flags, "3.0,798,80,500", "--tp-size", 4)
    assert four.costs.seconds(Work(generating=1)) == pytest.approx(139e9 / 4 / 3e12 + 160 * 10e-6, rel=0.01)
    assert four.costs.token == pytest.approx(2 * 68.45e9 / 4 / 798e12 + 160 * 1.5 * 16384 / 400e9, rel=0.01)
    assert four.token_bytes == 320 * 1024
    assert four.limits.kv_cache_tokens == pytest.approx((4 * 72 * 2**30 - 141.1e9) / (320 * 1024), rel=0.01)
    for more, words in (("h100",), "or --tp-size"), (("3.0,798,80", "--tp-size", 4), "a fourth number"):
        with pytest.raises(InflightError, match=words):
            made_by(tmp_path, *flags, *more)


def test_the_built_in_profiles_predict_the_h100s_steps():
    for (count, length, new), (ms, fp8_ms) in STEPS.items():
        work = Work(count, count * length) if new == 1 else Work.of(0, 0, [(0, length)] * count)
        assert MEASURED.costs.seconds(work) == pytest.approx(ms / 1e3, rel=0.1)
        assert not fp8_ms or MEASURED_FP8.costs.seconds(work) == pytest.approx(fp8_ms / 1e3, rel=0.1)


def test_a_calibration_on_a_gpu_finds_that_products_wait_for_the_weights(monkeypatch):
    """The times are like an H100's: the knee is soft, a shared prefix costs by the tile, and long steps vary."""
    rng, clock = random.Random(0), VirtualClock()

    def seconds(work):
        tokens = work.generating + work.context_tokens
        ms = np.interp(tokens, [1, 128, 256, 512, 8192], [6.6, 7.2, 8.2, 13.4, 174]) + work.generating * 0.005
        ms += (work.generation_reads - work.shared_reads) * 4.4e-5 + work.context_pairs * 1.8e-6
        ms += 2.6 * -(-work.generating // 128) if work.shared_reads else 0
        return ms / 1e3

    def noisy(work):
        return seconds(work) * rng.gauss(1, 0.05 if work.context_tokens > 2048 else 0.01)

    monkeypatch.setattr(fit, "Loop", partial(Loop, now=clock.now))
    costs = fit_costs(fit.calibrate(CostRunner(SimpleNamespace(seconds=noisy), MEASURED.limits, clock, [5]), 1000))
    assert costs.weights > 128 * costs.token
    for work in Work(1, 256), Work(237, 237 * 1500), Work(1857, 1857 * 192):
        assert costs.seconds(work) == pytest.approx(seconds(work), rel=0.1)


def test_a_computed_profile_ignores_no_flag(tmp_path):
    flags = ("--model", "llama-3.1-8b", "--random-weights", "--card", "h100")
    assert made_by(tmp_path, *flags, "--max-num-tokens", 100).limits.max_num_tokens == 100
    for precision in ("--quantization", "int8"), ("--dtype", "float32"):
        with pytest.raises(InflightError, match="16-bit"):
            made_by(tmp_path, *flags, *precision)


def test_every_kind_of_profile_carries_the_models_windows(tmp_path):
    save_tiny_model(model := tmp_path / "model", "gemma3_text", num_hidden_layers=6, sliding_window=9, head_dim=16)
    windows, log = (0, 9, 9, 9, 9, 9), tmp_path / "steps.jsonl"
    loop = build_loop(LoopSettings(model=str(model), step_time=0, step_log=log))
    loop.add(Request(id="", prompt=[1], max_tokens=20))
    drain(loop)
    loop.close()
    assert loop.limits.windows == windows
    calibration = "--calibrate", "--model", model, "--max-num-tokens", 8, "--max-batch-size", 2
    for arguments in ("--model", model, "--card", "h100"), (log,), calibration:
        assert made_by(tmp_path, *arguments).limits.windows == windows


def test_a_step_of_a_mixture_pays_for_the_experts_that_it_touches(tmp_path):
    """Qwen3-30B-A3B has 30.5 billion weights, of which a token uses 3.3. Both count its embedding of 0.3."""
    card = ("--card", "1,1000,80", "--efficiency", "1")
    costs = made_by(tmp_path, "--model", "qwen3-30b-a3b", "--random-weights", *card).costs
    billions = {tokens: costs.seconds(Work(context_tokens=tokens)) * 1e3 / 2 for tokens in (1, 16, 256, 100_000)}
    rng = random.Random(0)
    touched = sum(len({it for _ in range(16) for it in rng.sample(range(128), 8)}) for _ in range(480)) / 10
    expected = {1: 3.04, 16: 1.23 + touched * 3 * 2048 * 768 / 1e9, 256: 30.2, 100_000: 100 * 2.73}
    assert billions == pytest.approx(expected, rel=0.01)


COSTS = Costs(
    step=0.002,
    weights=0.008,
    token=5e-4,
    generating=2e-4,
    generation_read=1e-6,
    shared_read=2e-7,
    context=3e-4,
    context_pair=2e-7,
)


def test_a_fit_recovers_the_costs_behind_a_step_log(tmp_path):
    rng = random.Random(0)
    rows = [
        {
            "id": str(n),
            "arrival": n / 4,
            "prompt": [1] * rng.choice([0, 600]) + [2 + n] * rng.randint(5, 500),
            "output_tokens": rng.randint(5, 60),
        }
        for n in range(40)
    ]
    profile = Profile(name="true", source="fitted", costs=COSTS)
    run_rows(tmp_path, rows, profile, max_num_tokens=256, chunking="fcfs", prefix_cache=True)
    fitted = made_by(tmp_path, tmp_path / "steps.jsonl")
    assert asdict(fitted.costs) == pytest.approx(asdict(COSTS), rel=0.01)
    assert (fitted.source, fitted.limits.max_num_tokens) == ("fitted", 256)


@pytest.mark.parametrize("pace", [1, 0.7])  # of the machine during the calibration
def test_a_narrow_log_adds_the_cost_of_serving_to_a_calibration_and_a_stall_does_not(pace):
    rng, serving = random.Random(0), replace(COSTS, step=0.003, generating=3e-4)
    wide = [Work(*(rng.randrange(most) * rng.randint(0, 1) for most in (40, 9000, 4, 200, 10**5))) for _ in range(300)]
    narrow = [Work(1 + n % 30, 100, n // 290, 100 * (n // 290)) for n in range(300)]
    log = [(work, serving.seconds(work)) for work in narrow]
    fitted = fit_costs([*log, (Work(5, 100), 3.0)], [(work, pace * COSTS.seconds(work)) for work in wide])
    for work in (Work(1, 100), Work(32, 30000), Work(8, 800, 2, 500, 10**5)):
        assert fitted.seconds(work) == pytest.approx(serving.seconds(work), rel=0.02)
    assert fitted.shared_read is None  # never seen, so not taken to be free


def test_the_time_that_the_front_takes_is_fitted_to_requests_that_found_the_engine_idle(tmp_path):
    rows = [{"id": str(n), "arrival": 1 + 9 * n, "prompt_tokens": 9, "output_tokens": 9} for n in range(3)]
    run_rows(tmp_path, rows, Profile(name="true", source="fitted", costs=COSTS))
    lines = [json.loads(line) for line in (tmp_path / "steps.jsonl").open()]
    for event in (event for line in lines for event in line.get("arrived", ())):
        event["arrival"] -= 0.004
    (tmp_path / "steps.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert made_by(tmp_path, tmp_path / "steps.jsonl").costs.request == pytest.approx(0.004)


def test_a_calibration_times_the_model(tmp_path, tiny_model):
    sizes = ("--max-num-tokens", 32, "--max-batch-size", 4)
    profile = made_by(tmp_path, "--calibrate", "--model", tiny_model, "--backend", "reference", *sizes)
    assert profile.limits.max_seq_len == 512
    assert profile.costs.seconds(Work(generating=1)) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "only version 1"),
        ({"costs": {"step": -1}}, "0 or more"),
        ({"costs": {"stepp": 1}}, "stepp"),
        ({"costs": {"step": None}}, "not a profile"),
        ({"source": "measured"}, "source must be"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, change, message):
    load_profile("llama-3.2-1b-h100").save(path := tmp_path / "profile.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InflightError, match=message):
        load_profile(str(path))


def test_a_misspelt_profile_gets_a_suggestion():
    with pytest.raises(InflightError, match=r"Did you mean llama-3\.1-8b-h100"):
        load_profile("llama-3.1-8b")


def test_filler_is_in_the_vocabulary_has_logprobs_and_obeys_a_grammar(tiny_model):
    class OnlySeven(Grammars):
        def masks(self, step, drafts):
            return {
                entry: [np.array([1 << 7] + [0] * 9, np.int32)] for entry, id in enumerate(step.ids) if id == "bound"
            }

        def advance(self, updates):
            pass

    loop = build_loop(LoopSettings(model=tiny_model, step_time=0, max_num_tokens=16), OnlySeven())
    loop.add(Request(id="bound", prompt=[1], max_tokens=9, grammar="sevens"))
    loop.add(Request(id="free", prompt=range(20), max_tokens=3, params=SamplingParams(logprobs=2, prompt_logprobs=0)))
    updates = drain(loop)
    free = [update for update in updates if update.id == "free"]
    assert tokens_of(updates, "bound") == [7] * 9
    assert all(3 <= each.tokens[0] < 300 and len(each.logprobs[0].top) == 2 for each in free)
    assert (len(free), len(free[0].prompt_logprobs)) == (3, 19)


def test_a_recurrent_models_profile_pays_for_its_states():
    config = load_config(ModelSettings(model="qwen3.5-9b", random_weights=True))
    profile, state = computed_profile("", config, GPUS["h100"], 1), 24 * 32 * 128 * 128 * 4
    limits, token = profile.limits, 8 * 2 * 4 * 256 * 2
    assert profile.costs.generating == pytest.approx(2 * state / 3.35e12, rel=0.15)
    assert limits.state_tokens == pytest.approx(state / token, rel=0.1)
    assert 40e9 < limits.max_batch_size * state + limits.kv_cache_tokens * token < 0.9 * 80 * 2**30 - 17.9e9
