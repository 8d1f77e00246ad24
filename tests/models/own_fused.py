import torch
from torch import nn
from torch.nn.functional import pad


class OwnFusedModel(nn.Module):
    """Reads a text byte by byte, and fuses it with 16 image patches through one cross-attention layer."""

    image_size = 32
    rerank_depth = 16

    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads = heads
        self.patches = nn.Conv2d(3, width, kernel_size=8, stride=8)
        self.letters = nn.Embedding(256, width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.match_head, self.entailment_head = nn.Linear(width, 1), nn.Linear(width, 3)

    # Every fused model has these three.

    def image_tokens(self, pixels):
        patches = self.patches(2 * pixels - 1).flatten(2).mT.tanh()
        return torch.cat([patches.mean(1, keepdim=True), patches], 1)

    def text_tokens(self, texts):
        rows = [torch.tensor(list(f" {text}".encode()), device=self.letters.weight.device) for text in texts]
        letters = self.letters(nn.utils.rnn.pad_sequence(rows, batch_first=True))
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).bool()
        summary = (letters * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return torch.cat([summary, letters], 1), pad(mask, (1, 0), value=True)

    def fuse(self, image_tokens, states, mask):
        return self.fuse_with_attention(image_tokens, states, mask)[0]

    # Retrieval and classification. Re-ranking takes the last two as well.

    def encode_image(self, pixels):
        return self.pool_image(self.image_tokens(pixels))

    def encode_text(self, texts):
        return self.text_tokens(texts)[0][:, 0]

    def pool_image(self, image_tokens):
        return image_tokens[:, 0]

    def match_logit(self, pooled):
        return self.match_head(pooled)[:, 0]

    # Entailment.

    def entailment_logits(self, pooled):
        return self.entailment_head(pooled)

    # Grounding, with match_logit.

    def fuse_with_attention(self, image_tokens, states, mask):
        image_tokens = image_tokens.repeat_interleave(len(states) // len(image_tokens), 0)
        queries, keys, values = (
            tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for tokens in (self.query(states), self.key(image_tokens), self.value(image_tokens))
        )
        weights = (queries @ keys.mT).softmax(-1)
        return (states + (weights @ values).transpose(1, 2).flatten(2)).tanh(), weights


def load(checkpoint):
    model = OwnFusedModel()
    model.load_state_dict(torch.load(checkpoint, weights_only=True))
    return model.eval()
