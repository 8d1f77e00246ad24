"""What a model must offer. These describe methods: a model needs no base class but `torch.nn.Module`.

Shapes: B images, T texts, N image tokens and L text tokens (each with the class token first), W the width of a token,
D the width of the shared embedding. Pixels are float32 in [0, 1]: the model normalises them.

Optional on any model:
    preprocess(PIL image) -> 3 x H x W in [0, 1]. Without it, images are resized whole to `image_size`.
    tasks: the names of the tasks it can do, where its methods promise more than its weights hold.
    for_search(dtype) -> a faster twin that attacks search with, in place of autocast. It is never used to score.
"""

from typing import Protocol

from torch import Tensor


class DualEncoder(Protocol):
    """Does retrieval and zero-shot classification. Embeddings need not have unit length."""

    image_size: int | tuple[int, int]

    def encode_image(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x D."""

    def encode_text(self, texts: list[str]) -> Tensor:
        """T texts to T x D."""


class FusedModel(Protocol):
    """Reads an image and a text together. Each task asks for a head as well.

    Optional:
        fuse_pooled(image_tokens, states, mask) -> T x W, a cheaper `fuse(...)[:, 0]`.
        text_encoder_tokens(texts) -> (states, mask), where the text encoder's output is not what `fuse` takes.
        for_task(task, padded=False) -> a view that shares the weights and follows that task's rules of text length.
            `padded` asks for the fixed length that Co-Attack's released code uses in every attack step.
        pixel_mean, pixel_std: 3 x 1 x 1 tensors, which `protocol="paper"` needs.
    """

    image_size: int | tuple[int, int]

    def image_tokens(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x N x W."""

    def text_tokens(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """The T x L x W states that `fuse` takes, and a T x L mask that is False on the padding at the right."""

    def fuse(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """T x L x W. T is a multiple of B, and each image goes with its T / B consecutive texts."""


class MatchHead(Protocol):
    """With a dual encoder's methods: retrieval with re-ranking.

    Optional: `rerank_depth` (default 128), and `rerank_adds_cosine` (default False) to rank by logit plus cosine.
    """

    def pool_image(self, image_tokens: Tensor) -> Tensor:
        """Optional. B x N x W to the B x D of `encode_image`, so that one pass over an image serves both."""

    def match_logit(self, pooled: Tensor) -> Tensor:
        """The fused class tokens, T x W, to T scores: higher is a better match."""


class EntailmentHead(Protocol):
    def entailment_logits(self, pooled: Tensor) -> Tensor:
        """The fused class tokens, T x W, to T x 3: contradiction, neutral, entailment."""


class GroundingHead(Protocol):
    """With `match_logit`: grounding by Grad-CAM."""

    def fuse_with_attention(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`fuse`, and the T x heads x L x N cross-attention weights that it was computed from, in the same graph."""
