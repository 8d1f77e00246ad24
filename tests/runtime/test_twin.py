"""A twin computes its model's outputs and input gradients, and leaves the model alone."""

import pickle

import pytest
import timm
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_vlprobust.runtime import twin
from pytest_vlprobust.runtime.twin import block
from tests.models import dual_builders as build
from tests.models.dual_builders import TEXTS, assert_same

WITH_OUR_BLOCKS = ["hf-clip", "hf-siglip", "vit", "wide", "siglip", "timm-token"]


@pytest.fixture(scope="module", params=build.KINDS)
def model(request):
    return build.adapter(request.param)


def pixels_for(model):
    return torch.stack([model.preprocess(image) for image in build.photos()])


def output_and_gradient(encode, pixels, scale=1.0):
    pixels = pixels.clone().requires_grad_()
    output = encode(pixels)
    direction = torch.randn(output.shape[1:], generator=torch.Generator().manual_seed(0))
    return output.detach(), torch.autograd.grad((output * direction).sum() * scale, pixels)[0]


def assert_alike(first, second, pixels, tolerances=(2e-5, 2e-4), scale=1.0):
    results = (output_and_gradient(encode, pixels, scale) for encode in (first, second))
    for actual, expected, tolerance in zip(*results, tolerances, strict=True):
        assert_same(actual, expected, tolerance)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.seen.append((operation.overloadpacket.__name__, result))
        return result

    def products(self):
        return [result for name, result in self.seen if name in {"mm", "addmm", "convolution"}]


def test_a_float32_twin_is_the_same_function(model):
    fast = model.for_search(torch.float32)
    assert_alike(fast.encode_image, model.encode_image, pixels_for(model))
    for texts in (TEXTS, TEXTS[:3]):
        assert_same(fast.encode_text(texts), model.encode_text(texts))


@pytest.mark.parametrize(("dtype", "tolerances"), [(torch.bfloat16, (0.04, 0.3)), (torch.float16, (0.005, 0.1))])
def test_a_half_precision_twin_is_close(model, dtype, tolerances):
    """The loss is so small that its gradient would round to zero in float16."""
    fast = model.for_search(dtype)
    assert_alike(fast.encode_image, model.encode_image, pixels_for(model), tolerances, scale=1e-12)
    assert_same(fast.encode_text(TEXTS), model.encode_text(TEXTS), tolerances[0])


def test_the_middle_is_in_half_precision_and_the_ends_are_not(model):
    fast, pixels = model.for_search(torch.bfloat16), pixels_for(model)
    with Operations() as operations:
        fast.encode_image(pixels)
    first, *middle, last = (result.dtype for result in operations.products())
    assert first == last == torch.float32
    assert torch.bfloat16 in middle


def test_an_image_pass_never_waits_for_the_device(model):
    """Meta tensors hold no values, so reading one is an error. So is a tensor that did not move with the twin."""
    fast = model.for_search(torch.float32).to("meta")
    pixels = pixels_for(model).to("meta").requires_grad_()
    assert torch.autograd.grad(fast.encode_image(pixels).sum(), pixels)[0].is_meta


def test_the_model_is_left_alone(model):
    def state():
        tensors = [*model.parameters(), *model.buffers()]
        facts = [(each.data_ptr(), each.dtype, each.stride(), each.requires_grad, each.grad) for each in tensors]
        return facts, [(id(module), module.training) for module in model.modules()], [each.clone() for each in tensors]

    model.train()
    before = state()
    fast = model.for_search(torch.bfloat16)
    fast.encode_image(pixels_for(model).requires_grad_()).sum().backward()
    after = state()
    model.eval()
    assert before[:2] == after[:2]
    assert all(map(torch.equal, before[2], after[2], strict=True))
    assert not any(weight.requires_grad for weight in fast.parameters())
    assert not any(module.training for module in fast.modules())


@pytest.mark.parametrize("kind", WITH_OUR_BLOCKS)
def test_both_towers_of_the_usual_models_run_our_block(kind):
    fast = build.adapter(kind).for_search(torch.float32)
    assert [len(part.blocks) for part in fast.modules() if isinstance(part, twin.BlockStack)] == [3, 3]


def test_a_float32_twin_shares_the_weights_that_it_does_not_rearrange():
    model = build.adapter("wide")
    fast = model.for_search(torch.float32)
    assert {each.data_ptr() for each in fast.state_dict().values()} == {
        each.data_ptr() for each in model.state_dict().values()
    }


@pytest.mark.parametrize("kind", ["hf-clip", "vit"])
def test_only_the_pooled_token_goes_through_the_last_mlp(kind):
    fast = build.adapter(kind).for_search(torch.float32)
    with Operations() as operations:
        fast.encode_image(pixels_for(fast))
        fast.encode_text(["a dog", "a big red dog"])
    assert [result.shape[1] for name, result in operations.seen if name == "silu"] == [17, 17, 1, 6, 6, 1]


def test_twins_can_be_pickled():
    fast = build.adapter("hf-siglip").for_search(torch.bfloat16)
    assert torch.equal(build.embeddings(pickle.loads(pickle.dumps(fast))), build.embeddings(fast))


@pytest.mark.parametrize("options", [{}, {"qkv_bias": False}, {"init_values": 0.5}, {"act_layer": torch.nn.ReLU}])
def test_a_timm_twin_keeps_every_token(options):
    sizes = build.TIMM_VIT | {"img_size": (26, 40)}  # Two rows of pixels fill no patch.
    vit = build.randomised(timm.models.VisionTransformer(**sizes, num_classes=0, **options))
    pixels = torch.rand(2, 3, 26, 40, generator=torch.Generator().manual_seed(0))
    assert_alike(twin.timm_vit_twin(vit, torch.float32).forward_features, vit.forward_features, pixels)


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend):
        torch.compiler.reset()
        compiled = torch.compile(block.block, backend=backend, fullgraph=True)
        monkeypatch.setattr(block, "_compiled_block", lambda: compiled)

    yield use
    torch.compiler.reset()


def test_one_compilation_serves_every_layer_and_batch_size(compile_with):
    compile_with(counter := CompileCounterWithBackend("aot_eager"))
    model = build.adapter("hf-clip")
    fast, pixels = model.for_search(torch.float32), pixels_for(model)
    fast.compile_blocks()
    for batch in (pixels, pixels[:2], pixels[:1], pixels.repeat(3, 1, 1, 1)):
        assert_alike(fast.encode_image, model.encode_image, batch)
    assert_same(build.embeddings(fast), build.embeddings(model))
    assert counter.frame_count == 1


def test_the_search_goes_on_where_nothing_can_be_compiled(compile_with):
    def no_compiler(*_):
        raise RuntimeError("no C compiler")

    compile_with(no_compiler)
    model = build.adapter("hf-siglip")
    fast = model.for_search(torch.float32)
    fast.compile_blocks()
    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_alike(fast.encode_image, model.encode_image, pixels_for(model))
