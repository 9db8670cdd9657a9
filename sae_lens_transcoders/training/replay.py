"""Cache the activations from calibration, because training starts on the same text."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

MAX_BYTES = 2**28
"""Only short runs gain much from the cache, and their calibration fits in this."""


class Replay[Parts: Sequence[Sequence[Tensor]]]:
    def __init__(self) -> None:
        self.is_recording, self._n_bytes = False, 0
        self._kept: dict[Hashable, Parts] = {}

    def result(self, key: Hashable, compute: Callable[[], Parts]) -> Parts:
        """Computes and stores while recording. After that, each stored result is served once."""
        if not self.is_recording:
            return self._kept.pop(key) if key in self._kept else compute()
        parts = compute()
        self._n_bytes += sum(tensor.nbytes for part in parts for tensor in part)
        if self._n_bytes <= MAX_BYTES:
            self._kept[key] = parts
        return parts
