"""Ray's router, made to follow the frontend's placement: its own measure of load counts calls, not sequences."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class ByName(RequestRouter):  # type: ignore[misc]
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        pending_request.routing_context.should_backoff = True  # or Ray would spin on a replica that does not answer
        named = [each for each in candidate_replicas if each.replica_id.unique_id == pending_request.args[0]]
        return [named or candidate_replicas]  # another refuses the call, which would otherwise wait for ever
