"""Each sparse path against its dense twin, on values and on every gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from sae_lens_transcoders.models.precision import use_fast_products
from sae_lens_transcoders.ops import dense, screening, select, sparse
from sae_lens_transcoders.ops.code import DenseCode, SparseCode, encode
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.select import BatchTopK, Threshold, TopK, top_k
from sae_lens_transcoders.ops.statistics import Reconstruction, outliers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RULES = {
    "topk": (TopK(7), SparseCode),
    "signed": (TopK(7, signed=True), SparseCode),
    "sparse relu": (Threshold(), SparseCode),
    "dense relu": (Threshold(), DenseCode),
    "jumprelu": (Threshold(0.3), SparseCode),
    "batchtopk": (BatchTopK(2), SparseCode),
    "batchtopk with too few positives": (BatchTopK(60), SparseCode),
}


def dense_activations(z, rule):
    match rule:
        case TopK(k, signed):
            kept = z * (z >= z.sort(descending=True).values[:, k - 1 : k])
            return kept if signed else kept.relu()
        case BatchTopK(k):
            return (z * (z >= z.flatten().sort(descending=True).values[k * len(z) - 1])).relu()
    return z * (z > rule.floor)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RULES)
def test_values_and_gradients_equal_the_dense_twin(name, device, monkeypatch):
    monkeypatch.setattr(select, "tokens_per_chunk", lambda *_: 40)
    rule, kind = RULES[name]
    x, W_enc, W_dec = torch.randn(100, 24), torch.randn(512, 24) / 24**0.5, torch.randn(512, 20)
    b_enc = 0.1 * torch.randn(512) - (0 if kind is DenseCode else 2.4)
    ours = [t.to(device, copy=True).requires_grad_() for t in (x, W_enc, b_enc, W_dec)]
    twin = [t.double().requires_grad_() for t in (x, W_enc, b_enc, W_dec)]
    direction = torch.randn(100, 20)

    code = encode(*ours[:3], rule)
    output = code.decode(ours[3])
    (
        (output * direction.to(device)).sum()
        + (code.values * code.per_entry(ours[3].norm(dim=1))).sum()
    ).backward()
    acts = dense_activations(twin[0] @ twin[1].T + twin[2], rule)
    expected = acts @ twin[3]
    ((expected * direction).sum() + (acts * twin[3].norm(dim=1)).sum()).backward()

    assert isinstance(code, kind)
    assert code.firing_counts().tolist() == acts.count_nonzero(0).tolist()
    pairs = [(output, expected), *((a.grad, b.grad) for a, b in zip(ours, twin, strict=True))]
    for got, wanted in pairs:
        torch.testing.assert_close(got.cpu().double(), wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [5, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_the_triton_kernels_equal_dense_products(dtype, width, device, monkeypatch):
    """On the CPU, under Triton's interpreter."""
    kernels = pytest.importorskip("sae_lens_transcoders.ops.kernels")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton either compiles or interprets")
    monkeypatch.setattr(sparse, "kernels_for", lambda _: kernels)
    matrix = torch.randn(6, 40) * (torch.rand(6, 40) < torch.linspace(0, 1, 6)[:, None])
    tensors = matrix, torch.randn(6, width), torch.randn(width, 40).T
    matrix, left, right = (t.to(device, dtype) for t in tensors)
    places = matrix.nonzero(as_tuple=True)
    pattern = sparse.Pattern(*(p.contiguous() for p in places), (6, 40))
    transposed, order = pattern.transposed
    for got, wanted in [
        (pattern.times(matrix[places], right), matrix.double() @ right.double()),
        (transposed.times(matrix[places][order], left), matrix.double().T @ left.double()),
        (pattern.sample(left, right), (left.double() @ right.double().T)[places]),
    ]:
        assert got.dtype == dtype
        assert (got - wanted).norm() < max(1e-13, 4 * torch.finfo(dtype).eps) * wanted.norm()


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton either compiles or interprets")
def test_the_whole_backward_pass_through_the_interpreted_kernels(monkeypatch):
    kernels = pytest.importorskip("sae_lens_transcoders.ops.kernels")
    monkeypatch.setattr(sparse, "kernels_for", lambda _: kernels)
    test_other_precisions_give_close_values_and_gradients(torch.float64, "cpu")


@pytest.mark.gpu
def test_a_gpu_without_triton(monkeypatch):
    monkeypatch.setattr(sparse, "kernels_for", lambda _: None)
    test_other_precisions_give_close_values_and_gradients(torch.bfloat16, "cuda")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_give_close_values_and_gradients(dtype, device):
    # Small whole numbers, and a bias that breaks ties, make the selection exact at 16 bits.
    x, W_enc = torch.randint(-1, 2, (30, 8)), torch.randint(-1, 2, (16, 8))
    tensors = [x, W_enc, torch.arange(16) / 16, torch.randn(16, 8).to(dtype)]
    ours = [t.to(device, dtype, copy=True).requires_grad_() for t in tensors]
    twin = [t.to(torch.float64, copy=True).requires_grad_() for t in tensors]
    encode(*ours[:3], TopK(3)).decode(ours[3]).square().sum().backward()
    (dense_activations(twin[0] @ twin[1].T + twin[2], TopK(3)) @ twin[3]).square().sum().backward()
    for got, wanted in zip(ours, twin, strict=True):
        assert (got.grad.cpu() - wanted.grad).norm() < 0.02 * wanted.grad.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_code_with_no_active_feature(device):
    x, W = (torch.randn(n, 8, device=device, requires_grad=True) for n in (5, 64))
    output = encode(x, W, torch.full((64,), -1e3, device=device), Threshold()).decode(W)
    output.sum().backward()
    assert output.shape == (5, 8)
    assert not output.any() and not x.grad.any() and not W.grad.any()


@pytest.mark.parametrize("rule", [TopK(2), Threshold()])
def test_a_nan_is_not_hidden(rule):
    x, W = torch.randn(400, 8), torch.randn(256, 8)
    x[3, 0] = torch.nan
    output = encode(x, W, torch.full((256,), -9.0), rule).decode(W)
    assert output.isnan().any(1).nonzero().flatten().tolist() == [3]


@given(st.integers(1, 40), st.sampled_from([1, 3, 4, 32, 96]), st.integers(1, 40), st.booleans())
def test_top_k_finds_what_torch_finds(groups, size, k, with_ties):
    z = torch.randn(3, groups * size, generator=torch.Generator().manual_seed(k))
    z, k = z.round() if with_ties else z, min(k, groups * size)
    values, indices = top_k(z, k)
    assert torch.equal(values.sort(descending=True).values, z.topk(k).values)
    assert torch.equal(z.gather(1, indices), values)
    assert all(len(set(row)) == k for row in indices.tolist())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "k"), [(1, 1), (7, 7), (9, 4), (1001, 3), (9000, 250)])
def test_the_top_k_kernel_finds_what_torch_finds(width, k, dtype, device):
    kernels = pytest.importorskip("sae_lens_transcoders.ops.kernels")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton either compiles or interprets")
    z = torch.randn(7, width)
    z[1], z[2], z[3], z[4] = z[1].round(), -z[2].abs(), -torch.inf, z[4].sort().values
    z[5, -1], z[6, 0] = -torch.nan, torch.inf
    z = z.to(device, dtype)
    assert kernels.suits_top_k(z, k)
    values, indices = kernels.top_k(z, k)
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(values.float().topk(k).values, z.float().topk(k).values, **exactly)
    torch.testing.assert_close(z.gather(1, indices), values, **exactly)
    assert (indices.diff() > 0).all()


@pytest.mark.skipif(not screening.has_8_bit_products(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("trouble", ["none", "a huge channel", "odd tokens", "twins", "zeros"])
def test_screening_finds_the_true_top_k_with_exact_values(trouble, monkeypatch):
    x, W, b = torch.randn(600, 250), torch.randn(9001, 250), torch.randn(9001)
    W *= torch.rand(9001, 1) + 0.5
    if trouble == "a huge channel":
        x[:, 0], W[:, 0] = 300 * x[:, 0], W[:, 0] / 300
    elif trouble == "odd tokens":
        x[0], x[1], x[2], x[3, 0] = 100 * x[0], x[1] / 100, 0, torch.nan
    elif trouble == "twins":
        W = W[:90].repeat(101, 1)[:9001] + 0.003 * W
    elif trouble == "zeros":
        W[::2] = 0
    again, exact = [], TopK.largest
    monkeypatch.setattr(TopK, "largest", lambda *a: again.append(len(a[1])) or exact(*a))
    values, columns = screening.ScreenedTopK(16).largest(x, W, b, 16)
    z = x.double() @ W.double().T + b
    torch.testing.assert_close(
        values.double(), z.gather(1, columns), atol=1e-3, rtol=1e-4, equal_nan=True
    )
    assert (z.gather(1, columns) < z.topk(16).values[:, -1:] - 1e-4).float().mean() < 1e-3
    assert sum(again) < 20 or trouble in ("a huge channel", "twins")


@pytest.mark.skipif(not screening.has_8_bit_products(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("k", [4, 64, 250])
def test_screening_encodes_few_tokens_again_at_any_k(k, monkeypatch):
    x, W, b = torch.randn(512, 512), torch.randn(16_000, 512), torch.zeros(16_000)
    again, exact = [], TopK.largest
    monkeypatch.setattr(TopK, "largest", lambda *a: again.append(len(a[1])) or exact(*a))
    columns = screening.ScreenedTopK(k).largest(x, W, b, k)[1]
    true = (x.double() @ W.double().T).topk(k).indices
    assert (true[:, :, None] == columns[:, None]).any(2).float().mean() > 0.999
    assert sum(again) < 0.05 * len(x)


@given(st.integers(1, 60), st.sampled_from([0.0, 1e3]))
def test_variance_explained_does_not_depend_on_batching(batch_size, offset):
    rng = torch.Generator().manual_seed(batch_size)
    y = torch.randn(60, 5, generator=rng) + offset + torch.arange(5)
    prediction = y + 0.5 * torch.randn(60, 5, generator=rng)
    fit = Reconstruction()
    for pair in zip(y.split(batch_size), prediction.split(batch_size), strict=True):
        fit.add(*pair)
    y, prediction = y.double().numpy(), prediction.numpy()
    error = ((y - prediction) ** 2).sum()
    assert fit.variance_explained == pytest.approx(1 - error / (60 * y.var(0).sum()), 1e-4)
    assert fit.variance_explained_release == pytest.approx(1 - error / (y.size * y.var()), 1e-4)


def test_a_sink_shows_in_the_residual_stream_or_in_y():
    residual_norm, y = torch.ones(9), torch.ones(9, 4)
    residual_norm[2], residual_norm[3], y[5] = 150, 4, 150
    assert outliers(residual_norm, y).nonzero().flatten().tolist() == [2, 5]
    assert not outliers(residual_norm, y, torch.inf).any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(0,), (1,), (33,), (2, 5)])
def test_the_cpus_dense_product_equals_float64(shape, transposed):
    x, b = torch.randn(*shape, 512)[..., ::2], torch.randn(600)[::2]
    W = torch.randn(256, 300).T if transposed else torch.randn(300, 256)
    wanted = x.double() @ W.double().T + b.double()
    torch.testing.assert_close(linear(x, W, b).double(), wanted, atol=1e-4, rtol=0)
    linear(x, W.requires_grad_(), b).sum().backward()
    torch.testing.assert_close(W.grad, x.reshape(-1, 256).sum(0).expand(300, -1))


def test_a_model_with_fast_products_gives_the_same_output():
    model = torch.nn.Sequential(torch.nn.Linear(256, 300), torch.nn.Linear(300, 256, bias=False))
    with torch.no_grad():
        wanted = model(x := torch.randn(3, 7, 256))
        torch.testing.assert_close(use_fast_products(model)(x), wanted)


@pytest.mark.parametrize("name", ["topk", "signed", "sparse relu"])
def test_second_derivatives_equal_the_dense_twin(name):
    rule = RULES[name][0]
    inputs = [torch.randn(*shape).double() for shape in [(9, 6), (512, 6), (512,), (512, 5)]]
    inputs = inputs[0], inputs[1] / 6**0.5, inputs[2] / 10 - 3, inputs[3]
    directions = tuple(map(torch.randn_like, inputs))

    def ours(x, W_enc, b_enc, W_dec):
        code = encode(x, W_enc, b_enc, rule)
        assert isinstance(code, SparseCode)
        return code.decode(W_dec).sin().sum()

    def twin(x, W_enc, b_enc, W_dec):
        return (dense_activations(x @ W_enc.T + b_enc, rule) @ W_dec).sin().sum()

    for product in (torch.autograd.functional.jvp, torch.autograd.functional.hvp):
        torch.testing.assert_close(*(product(f, inputs, directions) for f in (ours, twin)))


def test_forward_mode_is_refused_rather_than_wrong():
    x, W = torch.randn(4, 256), torch.randn(512, 256)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError):
        encode(torch.autograd.forward_ad.make_dual(x, x), W, torch.zeros(512), TopK(3))


@pytest.fixture
def remove_operator(monkeypatch):
    """torch caches an operator on its namespace, and looks it up again if that is deleted."""

    def remove(namespace, name):
        look_up = type(namespace).__getattr__

        def look_up_others(self, wanted):
            if self is namespace and wanted == name:
                raise AttributeError(name)
            return look_up(self, wanted)

        monkeypatch.delitem(vars(namespace), name, raising=False)
        monkeypatch.setattr(type(namespace), "__getattr__", look_up_others)
        assert not hasattr(namespace, name)

    return remove


@pytest.fixture
def no_private_sddmm(remove_operator, monkeypatch):
    remove_operator(torch.ops.aten, "_embedding_bag_per_sample_weights_backward")
    monkeypatch.setattr(sparse, "kernels_for", lambda _: None)
    monkeypatch.setattr(sparse, "_BLOCK_BYTES", 4096)


@pytest.mark.parametrize("device", DEVICES)
def test_sparse_products_without_torchs_private_operator(device, no_private_sddmm, monkeypatch):
    for name in RULES:
        test_values_and_gradients_equal_the_dense_twin(name, device, monkeypatch)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        test_other_precisions_give_close_values_and_gradients(dtype, device)
    test_a_code_with_no_active_feature(device)
    test_second_derivatives_equal_the_dense_twin("topk")


def test_the_public_sddmm_holds_one_block_at_a_time(no_private_sddmm):
    sizes = []

    class RecordSizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                sizes.append(result.nbytes)
            return result

    left, right = (torch.randn(n, 64, requires_grad=True) for n in (50, 300))
    places = (torch.rand(50, 300) < 0.02).nonzero(as_tuple=True)
    with RecordSizes():
        got = sparse.Pattern(*places, (50, 300)).sample(left, right)
    torch.testing.assert_close(got, (left @ right.T)[places])
    assert max(sizes) <= sparse._BLOCK_BYTES
    assert not got.requires_grad  # a graph would keep every block alive


def test_dense_products_without_torchs_private_operator(remove_operator, monkeypatch):
    remove_operator(torch.ops.mkldnn, "_linear_pointwise")
    monkeypatch.setattr(dense, "_HAS_BOTH", True)
    monkeypatch.setattr(dense, "_MIN_WEIGHTS", 1)
    for transposed in (False, True):
        test_the_cpus_dense_product_equals_float64((33,), transposed)
    for name in RULES:
        test_values_and_gradients_equal_the_dense_twin(name, "cpu", monkeypatch)
