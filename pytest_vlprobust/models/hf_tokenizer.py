"""A transformers tokenizer, with the length, padding and case that a dual encoder was trained on."""

from typing import Any

import torch
from torch import Tensor

from pytest_vlprobust.models.tokenising_by_word import decoded


class DualTokenizer:
    """Only the model's config and structure are read, so it need have no weights."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        is_siglip = model.config.text_config.model_type.startswith("siglip")
        self.has_mask = "attention_mask" in tokenizer.model_input_names
        # SigLIP reads its last position, and with no mask any tower reads the padding.
        self.pads_fully = model.config.model_type == "clip" or is_siglip or not self.has_mask
        # SigLIP 2 was trained on lower case, and its releases name a tokenizer that keeps capitals.
        self.lowers = is_siglip and type(tokenizer).__name__.startswith("Gemma")
        # Padding on the right leaves each text as it would be on its own.
        padding = {"padding": "max_length"} if self.pads_fully else {"padding": "longest", "padding_side": "right"}
        self.options = padding | {
            "max_length": _longest_text(model, tokenizer),
            "truncation": True,
            "return_tensors": "pt",
        }

    def __call__(self, texts: list[str]) -> Any:
        return self.tokenizer([text.lower() for text in texts] if self.lowers else texts, **self.options)

    def ids(self, texts: list[str]) -> Tensor:
        ids: Tensor = self(texts)["input_ids"]
        return ids

    def batches(self, texts: list[str]) -> list[dict[str, Tensor]]:
        """Ids and masks, in order. Where the longest text would set the padding, each text is a batch of its own."""
        encoded = [self(texts)] if self.pads_fully else [self([text]) for text in texts]
        return [{"attention_mask": torch.ones_like(each["input_ids"]), **each} for each in encoded]

    def largest_id(self) -> int:
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return int(max(set(self.tokenizer.get_vocab().values()) - special))

    def as_read(self, text: str) -> str:
        return decoded(self.tokenizer, self.ids([text])[0].tolist())

    # SigLIP's tokenizer would pickle the path of its vocabulary, which another machine may not have.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tokenizer": (type(self.tokenizer), vars(self.tokenizer))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind, attributes = state["tokenizer"]
        vars(self).update(state, tokenizer=object.__new__(kind))
        vars(self.tokenizer).update(attributes)


def _longest_text(model: Any, tokenizer: Any) -> int:
    config = model.config.text_config
    if model.config.model_type in ("clip", "siglip"):
        return int(config.max_position_embeddings)
    # RoBERTa numbers its positions from after its padding token's id.
    table = getattr(getattr(model.text_model, "roberta", model.text_model), "embeddings", None)
    unused = table.padding_idx + 1 if table is not None and hasattr(table, "padding_idx") else 0
    return int(min(getattr(config, "max_position_embeddings", 512) - unused, tokenizer.model_max_length))
