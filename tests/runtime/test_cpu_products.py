import pytest
import torch
from torch import nn

from pytest_vlprobust.runtime import cpu_products
from pytest_vlprobust.runtime.cpu_products import quickest_products


def outputs_and_gradients(dtype):
    torch.manual_seed(0)
    patches, block = (
        nn.Conv2d(3, 384, 4, 4),
        nn.TransformerEncoderLayer(384, 6, 512, 0, nn.GELU("tanh"), batch_first=True),
    )
    pixels = torch.rand(2, 3, 16, 16, dtype=dtype, requires_grad=True)
    tokens = block.to(dtype)(patches.to(dtype)(pixels).flatten(2).mT)
    (tokens @ tokens.mT.detach().flip(0)).square().mean().backward()
    return [tokens, pixels.grad, block.linear1.weight.grad]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_only_rounding_differs(dtype, error, monkeypatch):
    monkeypatch.setattr(cpu_products, "_is_emulated", lambda dtype: dtype.itemsize == 2)
    usual = outputs_and_gradients(dtype)
    with quickest_products(), quickest_products():
        quick = outputs_and_gradients(dtype)
    for ours, theirs in zip(quick, usual, strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).float().norm() <= error * theirs.float().norm()


def test_torch_is_left_as_it_was_after_an_error():
    before = torch._C._dispatch_dump("aten::mm"), outputs_and_gradients(torch.float32)[0]
    with pytest.raises(RuntimeError, match="cannot be multiplied"), quickest_products():
        torch.ones(32, 400) @ torch.ones(500, 400)
    assert torch._C._dispatch_dump("aten::mm") == before[0]
    assert outputs_and_gradients(torch.float32)[0].equal(before[1])
