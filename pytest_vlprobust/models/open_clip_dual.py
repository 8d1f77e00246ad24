"""Models of the open_clip library."""

from typing import Any

import open_clip
import torch
from open_clip.modified_resnet import Bottleneck, ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import TextTransformer, VisionTransformer
from open_clip.utils import to_2tuple
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.transforms import Compose, Normalize

from pytest_vlprobust.models.dual_adapter import DualAdapter
from pytest_vlprobust.models.tokenising_by_word import decoded, keeps_words_apart, memoised
from pytest_vlprobust.runtime import twin


class OpenClipDual(DualAdapter):
    """Adapts what `open_clip.create_model` and `open_clip.get_tokenizer` return. The model holds its preprocessing."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        config = PreprocessCfg(**open_clip.get_model_preprocess_cfg(model))
        super().__init__(tuple(to_2tuple(config.size)), config.mean, config.std)
        self.model = model
        steps = image_transform_v2(config, is_train=False).transforms
        self._resize = Compose([step for step in steps if not isinstance(step, Normalize)])
        by_word = type(tokenizer) is SimpleTokenizer or (
            type(tokenizer) is HFTokenizer and keeps_words_apart(tokenizer.tokenizer)
        )
        self._tokenizer = tokenizer
        self._ids = memoised(tokenizer) if by_word else tokenizer
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._resize(image)
        return pixels

    def as_read(self, text: str) -> str:
        ids = self._ids([text])[0].tolist()
        if isinstance(self._tokenizer, HFTokenizer):
            return decoded(self._tokenizer.tokenizer, ids)
        if isinstance(self._tokenizer, SimpleTokenizer):
            return str(self._tokenizer.decode(ids[1 : ids.index(self._tokenizer.eot_token_id)])).strip()
        return text

    def _image_features(self, normalised: Tensor) -> Tensor:
        stem = next((weight for weight in self.model.visual.parameters() if weight.dim() == 4), normalised)
        features: Tensor = self.model.encode_image(normalised.to(stem.dtype), normalize=False)
        return features

    def _tokenize(self, texts: list[str]) -> dict[str, Tensor]:
        return {"input_ids": self._ids(texts)}

    def _plain_text_tower(self) -> tuple[Any, str]:
        """The owner of the usual text layers, and how it pools. None for a tower with other layers or masks."""
        if type(self.model) is open_clip.CLIP:
            return self.model, self.model.text_pool_type
        text = self.model.text if type(self.model) is open_clip.CustomTextCLIP else None
        if text is not None and type(text) is TextTransformer and text.cls_emb is None and not text.use_pad_mask:
            return text, text.pool_type
        return None, ""

    def _end_positions(self, input_ids: Tensor) -> Tensor | None:
        tower, pooling = self._plain_text_tower()
        return input_ids.argmax(1) if pooling == "argmax" and tower.attn_mask is not None else None

    def _text_features(self, input_ids: Tensor) -> Tensor:
        model, length = self.model, input_ids.shape[1]
        if type(model) is open_clip.CLIP and length < model.context_length:
            # Its own `encode_text` takes only the full length.
            tokens = model.token_embedding(input_ids) + model.positional_embedding[:length]
            tokens = model.transformer(tokens, attn_mask=model.attn_mask[:length, :length])
            pooled = tokens[torch.arange(len(tokens), device=tokens.device), input_ids.argmax(1)]
            return twin.project(model.ln_final(pooled), model.text_projection)
        features: Tensor = model.encode_text(input_ids, normalize=False)
        return features

    def _speed_up(self, dtype: torch.dtype) -> None:
        visual = self.model.visual
        if type(visual) is VisionTransformer:
            _speed_up_vit(visual, dtype)
        elif type(visual) is ModifiedResNet:
            _speed_up_resnet(visual, dtype)
        elif type(visual) is TimmModel:
            visual.trunk = twin.timm_twin(visual.trunk, dtype)

        tower, pooling = self._plain_text_tower()
        causal = tower is not None and tower.attn_mask is not None
        if pooling != "last" and not (pooling == "argmax" and causal):
            return
        if stack := twin.block_stack(tower.transformer.resblocks, dtype, causal=causal, pooled_at=-1):
            self.search_text = twin.TextTower(
                tower.token_embedding, tower.positional_embedding, stack, tower.ln_final, tower.text_projection
            )


def _speed_up_vit(vit: Any, dtype: torch.dtype) -> None:
    vit.conv1 = twin.PatchMatmul.replacing(vit.conv1)
    class_token_only = vit.pool_type == "tok" and vit.attn_pool is None
    stack = twin.block_stack(vit.transformer.resblocks, dtype, pooled_at=0 if class_token_only else None)
    vit.transformer = stack or twin.LowPrecision(vit.transformer, dtype)


def _speed_up_resnet(resnet: Any, dtype: torch.dtype) -> None:
    for owner in [resnet, *(part for part in resnet.modules() if type(part) is Bottleneck)]:
        for number in "123":
            _fold_batch_norm(owner, f"conv{number}", f"bn{number}")
        if getattr(owner, "downsample", None) is not None:
            _fold_batch_norm(owner.downsample, "0", "1")
    # The first convolution reads the pixels, so it stays float32.
    resnet.conv2 = twin.LowPrecision(nn.Sequential(resnet.conv2, resnet.bn2, resnet.act2, resnet.conv3), dtype)
    resnet.bn2 = resnet.act2 = resnet.conv3 = nn.Identity()
    stages = nn.Sequential(resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
    resnet.layer1 = twin.LowPrecision(stages, dtype)
    resnet.layer2 = resnet.layer3 = resnet.layer4 = nn.Identity()


def _fold_batch_norm(owner: nn.Module, convolution_name: str, norm_name: str) -> None:
    convolution, norm = getattr(owner, convolution_name), getattr(owner, norm_name)
    if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
        setattr(owner, convolution_name, fuse_conv_bn_eval(convolution, norm).requires_grad_(False))
        setattr(owner, norm_name, nn.Identity())
