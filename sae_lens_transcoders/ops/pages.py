"""An allocator for large CPU results, such as gradients.

The page faults of fresh memory can cost more than the matmul that fills it. So we allocate through
NumPy, which asks the system for huge pages where torch does not, and we reuse freed buffers for as
long as someone holds a reference to `spare_pages()`.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_held: weakref.WeakValueDictionary[str, deque[np.ndarray]] = weakref.WeakValueDictionary()


def spare_pages() -> deque[np.ndarray]:
    """The pool of freed buffers. Keep a reference to enable reuse; clear it to free the memory."""
    return _held.setdefault("spare", deque(maxlen=4))


def empty_rows(n_rows: int, like: Tensor) -> Tensor:
    """An uninitialised (n_rows, like.shape[1]) tensor of `like`'s dtype."""
    spare, shape = spare_pages(), (n_rows, like.shape[1] * like.itemsize)
    for _ in range(len(spare)):
        if (pages := spare.popleft()).shape == shape:
            break
        spare.append(pages)
    else:
        pages = np.empty(shape, np.uint8)
    # torch holds the view for as long as any tensor shares its memory.
    weakref.finalize(view := pages[:], lambda: spare_pages().append(pages))
    return torch.from_numpy(view).view(like.dtype)
