"""From the value of `--speculate` to a drafter."""

from collections.abc import Callable

from inflight.engine.drafters.interface import Drafter, Workspace
from inflight.engine.drafters.ngram import NgramDrafter

DRAFTERS: dict[str, Callable[[Workspace], Drafter]] = {"ngram": NgramDrafter}
