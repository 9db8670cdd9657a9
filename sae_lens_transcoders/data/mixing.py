"""Divide each batch among the sources, in proportion to their shares."""

import math


def quotas(shares: dict[str, float], served: dict[str, int], batch_size: int) -> dict[str, int]:
    """How many tokens each source gives to the next batch, given how many it has served so far.

    After every batch, each source's total is within about one token of its share.
    """
    total = sum(served.values()) + batch_size
    owed = {name: share * total - served[name] for name, share in shares.items()}
    counts = {name: max(0, math.floor(debt)) for name, debt in owed.items()}
    while sum(counts.values()) < batch_size:
        counts[max(counts, key=lambda name: owed[name] - counts[name])] += 1
    while sum(counts.values()) > batch_size:
        counts[min(filter(counts.get, counts), key=lambda name: owed[name] - counts[name])] -= 1
    return counts
