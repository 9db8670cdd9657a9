"""Memory for a CPU's large results, such as gradients.

Touching fresh pages can cost more than the product that fills them. So they are huge ones, which
NumPy asks for and torch does not, and while something holds the spare list, they are used again.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_held: weakref.WeakValueDictionary[str, deque[np.ndarray]] = weakref.WeakValueDictionary()


def spare_pages() -> deque[np.ndarray]:
    """The list of freed results. Hold it to have them used again, and clear it to let them go."""
    return _held.setdefault("spare", deque(maxlen=4))


def empty_rows(n_rows: int, like: Tensor) -> Tensor:
    """(n_rows, like's width), in like's dtype."""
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
