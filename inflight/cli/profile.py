"""`inflight profile`."""

import statistics
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated

import typer

from inflight.cli.options import changed, refuse_unused, with_settings
from inflight.engine.cost.model import GPUS, Deployment, GpuSpec, Profile, computed_profile
from inflight.engine.runners.settings import ParallelSettings
from inflight.errors import InflightError
from inflight.models.config import load_config
from inflight.models.settings import ModelSettings
from inflight.records import check_writable
from inflight.scheduler.settings import Limits, SchedulingSettings

SIZES = {each.name for each in fields(Limits)}


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(SchedulingSettings, ParallelSettings, ModelSettings):
    pass


@with_settings(ProfileSettings, without={each.name for each in fields(SchedulingSettings)} - SIZES)
def profile(
    context: typer.Context,
    settings: ProfileSettings,
    logs: Annotated[list[Path] | None, typer.Argument(help="Step logs of one model on one device.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write the profile.")] = Path("profile.json"),
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Also time --model here, briefly.")] = False,
    card: Annotated[str | None, typer.Option(help="Compute it instead, for h100 or TB/s,TFLOP/s,GiB[,GB/s].")] = None,
    efficiency: Annotated[
        float | None, typer.Option(min=0.01, max=1, help="The share of --card reached. Default: what an H100 reached.")
    ] = None,
) -> None:
    """Make a cost model for --profile: fitted to step logs and a calibration, or computed from a card's ceilings."""
    if bool(card) == bool(logs or calibrate):
        raise InflightError("Give step logs, --calibrate or both to fit a profile, or else --card to compute one.")
    if out.exists() and any(log.exists() and log.samefile(out) for log in logs or ()):
        raise InflightError(f"--out would overwrite the step log {out}: name another file.")
    if card and (settings.quantization not in (None, "fp8") or settings.dtype == "float32"):
        raise InflightError("A computed profile is of a 16-bit or FP8 model: for another precision, fit one.")
    refuse_unused(context, _unused(card, calibrate), settings, shared=True)
    check_writable(out)
    if card:
        made = _computed(settings, card, efficiency)
    else:
        named_model = "model" in context.meta["typed"] or "model" in changed(settings, ModelSettings)
        made = _fitted(logs or [], settings, calibrate, named_model, out.stem)
    replace(made, limits=settings.limits(made.limits)).save(out)
    print(f"Wrote the {made.source} profile {out}.")


def _unused(card: str | None, calibrate: bool) -> dict[str, str]:
    unused = {each.name: "is no part of a profile" for each in fields(SchedulingSettings) if each.name not in SIZES}
    if card:
        return unused | dict.fromkeys(("device", "backend", "batch_invariant"), "is for --calibrate")
    unused |= dict.fromkeys(("efficiency", "tp_size"), "is for --card")
    if not calibrate:
        unused |= {each.name: "is for --calibrate or --card" for each in fields(ModelSettings)}
    return unused


def _computed(settings: ProfileSettings, card: str, efficiency: float | None) -> Profile:
    gpu, model, ranks = _gpu_spec(card), load_config(settings), settings.tp_size
    if ranks > 1 and not gpu.link_bytes_per_s:
        raise InflightError(f"--tp-size needs the GB/s between GPUs as a fourth number, such as --card {card},32.")
    if model.scheme and model.scheme.coding.code != "fp8":
        raise InflightError(f"A computed profile is of a 16-bit or FP8 model: for {model.scheme.coding.code}, fit one.")
    fp8 = {"weights": bool(settings.quantization or model.scheme), "cache": settings.kv_cache_dtype == "fp8"}
    name = f"{settings.model} on {f'{ranks} x ' * (ranks > 1)}{card}" + "".join(f", FP8 {it}" for it in fp8 if fp8[it])
    return computed_profile(name, model, gpu, efficiency, Deployment(2 - fp8["weights"], 2 - fp8["cache"], ranks))


def _gpu_spec(text: str) -> GpuSpec:
    if text.lower() in GPUS:
        return GPUS[text.lower()]
    try:
        bandwidth, flops, memory, *link = numbers = [float(part) for part in text.split(",")]
        if all(0 < each < 1e6 for each in numbers) and len(link) < 2:
            return GpuSpec(bandwidth * 1e12, flops * 1e12, memory * 2**30, sum(link) * 1e9)
    except ValueError:
        pass
    raise InflightError(f"--card must be {', '.join(GPUS)}, or TB/s,TFLOP/s,GiB such as 3.35,989,80; not {text!r}.")


def _fitted(
    logs: list[Path], settings: ProfileSettings, with_calibration: bool, named_model: bool, name: str
) -> Profile:
    from inflight.bench.simulation.step_samples import read_samples
    from inflight.engine.cost.fit import calibrate, fit_costs, median_error

    read = [read_samples(log) for log in logs]
    limits, timed = [each.limits for each in read], []
    models = {each.model for each in read if each.model}
    if len(models) > 1:
        raise InflightError(f"A profile is of one model, and these logs are of {' and '.join(sorted(models))}.")
    if with_calibration and not named_model and models - {settings.model}:
        raise InflightError(f"--calibrate would time {settings.model}, and the log is of {min(models)}: add --model.")
    if limits:
        settings.limits(limits[0])  # a size that does not fit should not wait for the calibration
    if with_calibration:
        from inflight.engine.runners.model import ModelRunner

        runner = ModelRunner(settings, settings)
        limits.append(runner.limits)
        timed = calibrate(runner, runner.model.vocab_size)
    served = [sample for each in read for sample in each.samples]
    transits = [seconds for each in read for seconds in each.transits]
    costs = replace(fit_costs(served, timed), request=statistics.median(transits or [0.0]))
    error = median_error(costs, served or timed)
    print(f"Fitted to {len(served) + len(timed):,} steps, with a median error of {error:.1%}.")
    return Profile(name=name, source="fitted", costs=costs, limits=limits[0])
