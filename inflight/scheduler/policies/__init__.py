"""The policies by name: ours, and those that installed packages register."""

import ast
import importlib.util
import re
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from inflight.errors import InflightError
from inflight.scheduler.policies.balanced import Balanced
from inflight.scheduler.policies.cache_aware import CacheAware
from inflight.scheduler.policies.classic import GuaranteedNoEvict, MaxUtilization, PrefillFirst, StaticBatch
from inflight.scheduler.policies.deadline import Deadline
from inflight.scheduler.policies.fair import Fair
from inflight.scheduler.policies.preemptive import Mlfq, ShortestFirst
from inflight.scheduler.policies.stall_free import StallFree
from inflight.scheduler.policy import Policy
from inflight.settings import suggestion

ENTRY_POINTS = "inflight.policies"
BUILT_IN: dict[str, type[Policy]] = {
    "balanced": Balanced,
    "guaranteed-no-evict": GuaranteedNoEvict,
    "max-utilization": MaxUtilization,
    "fcfs": MaxUtilization,
    "static-batch": StaticBatch,
    "prefill-first": PrefillFirst,
    "stall-free": StallFree,
    "shortest-first": ShortestFirst,
    "mlfq": Mlfq,
    "cache-aware": CacheAware,
    "fair": Fair,
    "deadline": Deadline,
}


def policy_names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - BUILT_IN.keys())]


def policy_name(policy: str | Policy | type) -> str:
    if isinstance(policy, str):
        return policy
    return (policy if isinstance(policy, type) else type(policy)).__name__


def load_policy(policy: str | Policy | type) -> Policy:
    """From a class, an object, a name or `file.py:Class`. The last two may end in arguments: `mlfq(quantum=4)`."""
    arguments: dict[str, Any] = {}
    try:
        if isinstance(policy, str) and (call := re.fullmatch(r"(.+)\(([^()]*)\)", policy)):
            found, arguments = _find(call[1].strip()), _arguments(call[2])
        else:
            found = _find(policy) if isinstance(policy, str) else policy
        made = found(**arguments) if isinstance(found, type) and issubclass(found, Policy) else found
    except InflightError:
        raise
    except Exception as error:
        raise InflightError(f"Cannot load the policy {policy_name(policy)}: {type(error).__name__}: {error}") from error
    if not isinstance(made, Policy):
        raise InflightError(f"The policy {policy_name(policy)} must be a subclass of inflight.Policy.")
    return made


def split_policies(text: str) -> list[str]:
    """At the commas that are not between a policy's arguments."""
    return [each.strip() for each in re.split(r",(?![^()]*\))", text)]


def _arguments(text: str) -> dict[str, Any]:
    with suppress(SyntaxError, ValueError):
        match ast.parse(f"policy({text})", mode="eval").body:
            case ast.Call(args=[], keywords=keywords):
                named = {each.arg: ast.literal_eval(each.value) for each in keywords if each.arg}
                if len(named) == len(keywords):
                    return named
    raise InflightError(f"Cannot read the policy's arguments ({text}): give names and plain values, as in (quantum=4).")


def _find(name: str) -> object:
    if ":" in name:
        path, _, attribute = name.rpartition(":")
        return getattr(_import(Path(path)), attribute)
    # TensorRT-LLM's users write GUARANTEED_NO_EVICT.
    if built_in := BUILT_IN.get(name.lower().replace("_", "-")):
        return built_in
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        return entry.load()
    if "," in name:
        raise InflightError(f"An engine runs one policy, not {name!r}. Only `inflight simulate` takes a list.")
    names = policy_names()
    hint = suggestion(name, names) or f" Choose from {', '.join(names)}, or give FILE.py:CLASS."
    raise InflightError(f"There is no policy {name!r}.{hint}")


def _import(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"inflight_policy_{path.stem}", path)
    if not spec or not spec.loader:
        raise InflightError(f"{path} is not a Python file: give FILE.py:CLASS, or arguments as in mlfq(quantum=4).")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module
