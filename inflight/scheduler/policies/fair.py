"""After the Virtual Token Counter."""

import math
from collections import Counter
from collections.abc import Sequence

from inflight.scheduler.policies.likely_need import LikelyNeed
from inflight.scheduler.policy import RequestView, StepReport


class Fair(LikelyNeed):
    """Serve the tenant with the least service: 1 a prompt token, 2 an output token."""

    reorder = "tenants"
    seat_share = 1 / 8
    REMEMBERED = 10_000  # idle tenants

    def __init__(self) -> None:
        super().__init__()
        self._prompts: Counter[str] = Counter()  # by tenant, those that wait included
        self._outputs: Counter[str] = Counter()
        self._open: dict[str, tuple[str, int]] = {}  # by request: its tenant, and that one's prompt tokens before it
        self._were_surplus: set[str] = set()
        self._floor = 0  # the service of the tenant that was last chosen

    def order(self, request: RequestView) -> float:
        if request.surplus:
            self._were_surplus.add(request.id)
            return math.inf
        if request.id in self._were_surplus and request.cached_tokens > request.context_left:
            # A choice of a prompt that has had its turn: at the end of the line it would lose that from the cache.
            self._open.setdefault(request.id, (request.tenant, self._floor - 2 * self._outputs[request.tenant]))
        return self._service_before(request)

    def _service_before(self, request: RequestView) -> int:
        """The service that its tenant will have had when its turn comes."""
        tenant = request.tenant
        if request.id not in self._open:
            ahead = max(self._prompts[tenant], self._floor - 2 * self._outputs[tenant])  # no credit for idle time
            self._open[request.id], self._prompts[tenant] = (tenant, ahead), ahead + request.prompt_tokens
        return self._open[request.id][1] + 2 * self._outputs[tenant]

    def preempt(self, waiting: RequestView, running: Sequence[RequestView]) -> RequestView | None:
        """A tenant with no seat takes one from the tenant with the most."""
        if any(each.tenant == waiting.tenant for each in running):
            return None
        tenant, seats = Counter(each.tenant for each in running).most_common(1)[0]
        return next(each for each in reversed(running) if each.tenant == tenant) if seats > 1 else None

    def observe(self, step: StepReport) -> None:
        self._outputs.update(each.tenant for each in step.generation())
        for request, tokens in step.contexts():
            if request.id in self._open:
                self._floor = self._service_before(request)
            elif request.surplus:  # it has no place in the tenant's line, and is charged as it goes
                self._prompts[request.tenant] += tokens
            self._outputs[request.tenant] += not request.context_left  # its first token

    def finished(self, request: RequestView, reason: str) -> None:
        super().finished(request, reason)
        self._open.pop(request.id, None)
        self._were_surplus.discard(request.id)
        if len(self._prompts) > len(self._open) + self.REMEMBERED:
            for tenant in self._prompts.keys() - {tenant for tenant, _ in self._open.values()}:
                del self._prompts[tenant], self._outputs[tenant]
