"""Reads a record.yaml back into the settings that made it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from inflight.errors import InflightError

# A server at --url has its own engine, and of the recorded settings needs only these.
FOR_CLIENTS = ("model", "target_ttft_ms", "target_tpot_ms", "endpoint", "find_capacity", "min_within_targets")
logger = logging.getLogger(__name__)


def recorded_settings(path: Path, given: Mapping[str, Any], declared: Iterable[Field[Any]]) -> dict[str, Any]:
    """Those that the command has `declared`, or nothing if the file is no record. `given` are its flags.

    The address is never taken from a record, which could then send a load and a key anywhere.
    """
    try:
        record = yaml.safe_load(path.read_bytes()) if path.suffix in (".yaml", ".yml") else None
    except (OSError, yaml.YAMLError):
        return {}  # whatever reads it next names the fault
    if not isinstance(record, dict) or "results" not in record:
        return {}
    load, settings = record.get("workload"), record.get("settings")
    if record.get("version") != 1 or not isinstance(load, dict) or not isinstance(settings, dict):
        raise InflightError(f"{path} does not record its load and settings in version 1, so it cannot be replayed.")
    if record.get("extra_fields") and given.get("url") and not given.get("extra_body"):
        raise InflightError(f"{path} does not keep the values of {record['extra_fields']}: give --extra-body again.")
    usable = {each.name for each in declared} - {"url", "ray_address", "step_log"}
    if given.get("url"):
        usable &= {*FOR_CLIENTS, *load}
    if bool(given.get("url")) != (" at http" in str(record.get("title"))):
        usable -= {"endpoint", *["model"] * (not given.get("url"))}  # a server's name for a model is not one to load
    if given.get("step_time") or given.get("profile"):  # either flag replaces the recorded cost model
        settings = {name: value for name, value in settings.items() if name not in ("step_time", "profile")}
    values = {name: value for name, value in (settings | load).items() if value not in (None, "", [])}
    if unused := sorted(values.keys() - usable):
        logger.warning("These settings of %s do not apply here: %s.", path, ", ".join(unused))
    return {name: value for name, value in values.items() if name in usable}
