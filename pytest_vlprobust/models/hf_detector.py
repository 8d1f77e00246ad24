"""OWL-ViT and OWLv2, the open-vocabulary detectors of the transformers library."""

from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from pytest_vlprobust.models.hf_processors import ProcessorSteps
from pytest_vlprobust.runtime import twin


class TransformersDetector(nn.Module):
    def __init__(self, model: Any, tokenizer: Any, image_processor: Any) -> None:
        super().__init__()
        self.model, self.tokenizer, self._steps = model, tokenizer, ProcessorSteps(image_processor)
        self.image_size = self._steps.size
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self._steps.resized(image)

    def _tokenize(self, texts: list[str]) -> Any:
        length = self.model.config.text_config.max_position_embeddings
        return self.tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")

    def as_read(self, text: str) -> str:
        return str(self.tokenizer.decode(self._tokenize([text])["input_ids"][0], skip_special_tokens=True))

    @property
    def _towers(self) -> Any:
        return getattr(self.model, self.model.config.model_type)

    def locate(self, pixels: Tensor, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Each image may have several texts in a row, as many as each other."""
        mean, std = pixels.new_tensor([self._steps.mean, self._steps.std])[..., None, None]
        tokens = self._tokenize(texts).to(pixels.device)
        queries = self._towers.get_text_features(tokens["input_ids"], tokens["attention_mask"]).pooler_output
        grid = self.model.image_embedder((pixels - mean) / std)[0]
        features, count = grid.flatten(1, 2), len(texts) // len(pixels)
        logits = self.model.class_predictor(features, queries.unflatten(0, (len(pixels), count)))[0]
        centres, sizes = self.model.box_predictor(features, grid).float().split(2, 2)
        boxes = torch.cat([centres - sizes / 2, sizes], 2) * sizes.new_tensor(self.image_size[::-1] * 2)
        return boxes[:, None].expand(-1, count, -1, -1).flatten(0, 1), logits.mT.flatten(0, 1)

    locate_many = locate

    def for_search(self, dtype: torch.dtype) -> Self | None:
        copy = twin.frozen_copy(self)
        vision = copy._towers.vision_model
        vision.embeddings.patch_embedding = twin.PatchMatmul.replacing(vision.embeddings.patch_embedding)
        if (stack := twin.block_stack(vision.encoder.layers, dtype)) is None:
            return None
        vision.encoder.layers = nn.ModuleList([stack])
        return copy.eval()
