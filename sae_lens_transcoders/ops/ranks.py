"""The processes that train together, and the collectives that they need.

Every rank must make the same calls in the same order. With a single process the collectives
communicate nothing, so the same code serves any number of ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ShardedTensor:
    """A tensor whose rows are split among the ranks. `local` holds this rank's rows."""

    local: Tensor
    n_rows: int
    """The number of rows on all ranks together."""


class Ranks:
    """This process's rank, and the collectives of `torch.distributed` as functions of tensors.

    CPU tensors and Python objects go through `host`, a Gloo process group. Other tensors are moved
    to `device`, and go through the default group.
    """

    def __init__(self, host: Any = None, device: str = "cpu") -> None:
        self.host, self._device = host, device
        self._common_error: Exception | None = None
        self.rank: int = 0 if host is None else host.rank()
        self.size: int = 1 if host is None else host.size()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, n_rows: int, rank: int | None = None) -> slice:
        """The rows that a rank owns (by default this rank), split as `DTensor` splits them."""
        rank, each = self.rank if rank is None else rank, rows_each(n_rows, self.size)
        return slice(min(rank * each, n_rows), min((rank + 1) * each, n_rows))

    def all_gather(self, part: Tensor, n_rows: int | None = None) -> Tensor:
        """All ranks' rows, concatenated in rank order.

        If each rank holds its `share` of `n_rows`, pass that, to save exchanging the lengths.
        """
        if self.size == 1:
            return part
        lengths = [] if n_rows is not None else self.all_gather_object(len(part))
        longest = max(lengths) if n_rows is None else rows_each(n_rows, self.size)
        own = self._on_exchange_device(part).new_zeros(longest, *part.shape[1:])
        own[: len(part)] = part.detach()
        whole = own.new_empty(self.size, *own.shape)
        self._call(dist.all_gather, list(whole), own, on=own)
        if n_rows is not None:
            return whole.flatten(0, 1)[:n_rows]
        return torch.cat([rows[:n] for rows, n in zip(whole, lengths, strict=True)])

    def all_reduce(self, part: Tensor, operation: str) -> Tensor:
        """The elementwise "SUM", "MIN" or "MAX" over ranks."""
        if self.size == 1:
            return part
        total = self._on_exchange_device(part.detach()).clone(memory_format=torch.contiguous_format)
        self._call(dist.all_reduce, total, getattr(dist.ReduceOp, operation), on=total)
        return total

    def all_to_all(self, chunks: Tensor) -> Tensor:
        """Sends `chunks[r]` to rank r. Row r of the result is the chunk that rank r sent here."""
        received = torch.empty_like(chunks := chunks.contiguous())
        self._call(dist.all_to_all_single, received, chunks, on=chunks)
        return received

    def collect(self, part: Tensor, whole: Tensor) -> None:
        """Gather each rank's `share` into rank 0's `whole`, one rank at a time, via the CPU."""
        if not self.is_first:
            self._call(dist.send, part.to("cpu", whole.dtype).contiguous(), 0)
            return
        for rank in range(self.size):
            rows = whole[self.share(len(whole), rank)]
            if rank:
                part = torch.empty(rows.shape, dtype=whole.dtype)
                self._call(dist.recv, part, rank)
            rows.copy_(part)

    def all_gather_object[T](self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. It must be picklable."""
        values = [value] * self.size
        if self.size > 1:
            self._call(dist.all_gather_object, values, value)
        return values

    def on_all[T](self, function: Callable[[], T]) -> T:
        """Call `function` on every rank. If it raises on one, all raise, so that none hangs."""
        if self.size == 1:
            return function()
        result: Any = None
        error: Exception | None = None
        try:
            result = function()
        except Exception as own:
            error = own
        if common := next(filter(None, self.all_gather_object(error and _picklable(error))), None):
            # All ranks must raise the same type, or they would handle it in different ways.
            self._common_error = common
            raise common from error
        return result

    def from_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 and broadcast its result. If it raises, all ranks raise."""
        result: Any = self.on_all(function if self.is_first else lambda: None)
        return self.all_gather_object(result)[0]

    def all_raised(self, error: Exception) -> bool:
        """Whether every rank is handling this error, so that collectives are still safe."""
        return self.size == 1 or self._common_error in (error, error.__cause__ or error)

    def _on_exchange_device(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else tensor.to(self._device)

    def _call(self, collective: Callable[..., Any], *args: Any, on: Tensor | None = None) -> None:
        try:
            collective(*args, group=self.host if on is None or on.is_cpu else None)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConnectionError(f"Rank {self.rank} has lost the others: {error}") from error


ALONE = Ranks()


def rows_each(n_rows: int, n_ranks: int) -> int:
    """The number of rows in a full shard. The last ranks may have fewer."""
    return -(-n_rows // n_ranks)


def _picklable(error: Exception) -> Exception:
    """The error as one of the built-in types that callers catch, which can always be pickled."""
    kinds = (FileExistsError, FileNotFoundError, ValueError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
    common = kind(str(error) if isinstance(error, kind) else repr(error))
    for note in getattr(error, "__notes__", ()):
        common.add_note(note)
    return common
