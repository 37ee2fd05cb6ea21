"""How evenly an engine served its tenants while they competed."""

import numpy as np
from numpy.typing import NDArray

WINDOWS = 10
OUTPUT_WEIGHT = 2  # an output token is this much service and a prompt token 1, as in the Virtual Token Counter
Array = NDArray[np.float64]


def fairness(tenants: list[str], requests: Array) -> float:
    """Jain's index of each tenant's service over its max-min fair share: 1 is fair, and 1/n is all for one of n.

    Every request is served in the end, so the totals show nothing. The run is cut into windows, and in each a tenant's
    demand is what it would have had by then if no request had waited for its first token.
    """
    arrival, first, finish, prompt, output = requests.T  # each [requests]
    _, owners = np.unique(tenants, return_inverse=True)

    def service(begins: Array, until: float) -> Array:  # [tenants]
        progress = np.clip((until - begins) / np.maximum(finish - first, 1e-9), 0, 1)
        return np.bincount(owners, (begins <= until) * (prompt + OUTPUT_WEIGHT * output * progress)).astype(float)

    indices, weights, before = [], [], np.zeros(owners.max() + 1)
    for edge in np.linspace(arrival.min(), finish.max() + 1e-6, WINDOWS + 1)[1:]:
        served = service(first, edge)
        got, wanted, before = served - before, service(arrival, edge) - before, served
        if got.sum() > 0:
            got, wanted = got[wanted > 0], wanted[wanted > 0]
            ratios = got / _max_min_shares(wanted, got.sum())
            indices.append(ratios.sum() ** 2 / (len(ratios) * (ratios**2).sum()))
            weights.append(got.sum())
    return float(np.average(indices, weights=weights)) if weights else 1.0


def _max_min_shares(demands: Array, total: float) -> Array:
    """Small demands are met in full, and the others share the rest equally."""
    ascending = np.sort(demands)
    levels = (total - np.cumsum(ascending) + ascending) / np.arange(len(demands), 0, -1)
    return np.minimum(demands, float(levels.max()))
