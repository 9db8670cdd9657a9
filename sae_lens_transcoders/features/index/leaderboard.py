"""The few best entries of each of many owners, kept as entries stream past."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Fields = dict[str, Tensor]


class Leaderboard:
    """Each owner has some places, best first. Of its entries with one key, only the best counts.

    But for ties, which go to the earlier entry, the result does not depend on the order of the
    offers. So a board can take in another's entries, from a file or from another rank.
    """

    def __init__(self, n_owners: int, n_places: int, blank: Mapping[str, Tensor]) -> None:
        """`blank` gives the shape, dtype and device of each field of one entry, and has a `key`."""
        self.scores = torch.full((n_owners, n_places), -torch.inf, device=blank["key"].device)
        self.fields = {
            name: one.new_zeros(n_owners, n_places, *one.shape) for name, one in blank.items()
        }

    def offer(
        self, owners: Tensor, scores: Tensor, keys: Tensor, describe: Callable[[Tensor], Fields]
    ) -> Tensor:
        """Gives the indices of the entries that won a place. Only those are `describe`d."""
        offered = self._promising(owners, scores, keys)
        if not len(offered):
            return offered
        touched, rows = owners[offered].unique(return_inverse=True)
        held_rows, held_places = (self.scores[touched] > -torch.inf).nonzero(as_tuple=True)
        held = touched[held_rows], held_places
        rows, scores = torch.cat([held_rows, rows]), torch.cat([self.scores[held], scores[offered]])
        keys = torch.cat([self.fields["key"][held].long(), keys[offered]])
        ranked, places = _ranked(rows, scores, keys)
        ranked, places = (part[places < self.scores.shape[1]] for part in (ranked, places))

        is_new = ranked >= len(held_rows)
        winners, stayers = offered[ranked[is_new] - len(held_rows)], ranked[~is_new]
        described, to = describe(winners), touched[rows[ranked]]
        self.scores[to, places] = scores[ranked]
        for name, field in self.fields.items():
            field[to[~is_new], places[~is_new]] = field[held[0][stayers], held[1][stayers]]
            field[to[is_new], places[is_new]] = described[name].to(field)
        return winners

    def _promising(self, owners: Tensor, scores: Tensor, keys: Tensor) -> Tensor:
        """The entries that beat their owner's last place, and any entry with their key."""
        found = (scores > self.scores[:, -1][owners]).nonzero()[:, 0]
        is_same = self.fields["key"][owners[found]] == keys[found, None]
        return found[~(is_same & (self.scores[owners[found]] >= scores[found, None])).any(1)]


def _ranked(owners: Tensor, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The best entry for each owner and 31-bit key, and its place among the owner's."""
    order = scores.argsort(descending=True, stable=True)
    pairs, by_pair = ((owners << 31) + keys)[order].sort(stable=True)
    is_first = torch.ones_like(pairs, dtype=torch.bool)
    is_first[by_pair[1:]] = pairs[1:] != pairs[:-1]
    order = order[is_first]
    owners, by_owner = owners[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(owners, owners)
    return order[by_owner], places
