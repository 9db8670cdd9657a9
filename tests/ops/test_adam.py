"""Adam on a factored gradient, against torch's Adam on the dense one."""

import pytest
import torch

from sae_lens_transcoders.ops import adam, sparse
from sae_lens_transcoders.ops.code import DenseCode, SparseCode

from support.common import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", ["blocks", "dense blocks", "kernel for blocks", "one kernel"])
@pytest.mark.parametrize(("width", "has_decay"), [(5, False), (1100, True)])
def test_it_equals_torchs_adam(width, has_decay, path, device, monkeypatch):
    if "kernel" in path and device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton either compiles or interprets")
    kernels = pytest.importorskip("sae_lens_transcoders.ops.kernels") if "kernel" in path else None
    for module in (adam, sparse):
        monkeypatch.setattr(module, "kernels_for", lambda _: kernels)
    monkeypatch.setenv(adam.FUSED_KERNEL, str(int(path == "one kernel")))
    for name in ("_BLOCK_BYTES", "_DEVICE_BLOCK_BYTES"):
        monkeypatch.setattr(sparse, name, 4 * width * 4)
    twin = torch.randn(11, width, dtype=torch.float64)
    weight, start = twin.to(device, torch.float32), twin.clone()
    ours = adam.Adam([weight], (0.8, 0.99))
    theirs = torch.optim.Adam([twin], 0.01, (0.8, 0.99), adam.EPSILON)
    for step, density in enumerate([0.3, 0.0, 0.1, 0.9]):
        matrix = torch.randn(9, 11) * (torch.rand(9, 11) < density)
        dense, decay = torch.randn(9, width), torch.rand(11) * has_decay
        twin.grad = matrix.double().T @ dense.double() + decay[:, None] * twin
        theirs.step()
        matrix = matrix.to(device)
        places = [one.contiguous() for one in matrix.nonzero(as_tuple=True)]
        code = SparseCode(sparse.Pattern(*places, (9, 11)), matrix[tuple(places)])
        code = DenseCode(matrix) if path == "dense blocks" else code
        decay = decay.to(device) if has_decay else None
        gradient = adam.FactoredGradient(code, dense.to(device), decay)
        ours.step({weight: gradient}, {weight: 0.01}, step)
    assert (weight.cpu() - twin).norm() < 1e-4 * (twin - start).norm()
    for name, moment in ours.state[weight].items():
        torch.testing.assert_close(
            moment.cpu(), theirs.state[twin][name].float(), atol=1e-5, rtol=1e-4
        )
