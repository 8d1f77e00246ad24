"""Image-text-to-text models of the transformers library, through their own processor and chat template."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, RepetitionPenaltyLogitsProcessor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.hf_prompts import Inputs, Prompting, with_answers
from pytest_vlprobust.models.loaders.hub import quiet
from pytest_vlprobust.runtime.devices import total_memory
from pytest_vlprobust.runtime.recomputing import recomputing

SHARE_OF_MEMORY_FOR_A_GRADIENT = 0.4
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
SAMPLED = "the model's config asks for sampling or beams, and it was judged by greedy decoding"


class TransformersGenerative(nn.Module):
    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        _check_is_adaptable(model, processor)
        self.model, self.tokenizer, self._prompting = model, processor.tokenizer, Prompting(processor)
        self.why_no_gradient = self._prompting.why_no_gradient
        self.has_gradient = self.why_no_gradient is None
        config = model.generation_config
        ends = self.tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
        self.end_tokens = frozenset(torch.tensor(ends).view(-1).tolist())
        # Fingerprints read plain attributes.
        self._settings = f"{processor.image_processor.to_dict()} {processor.chat_template} {config.to_dict()}"
        self.notes = (SAMPLED,) if config.do_sample or (config.num_beams or 1) > 1 else ()

    def _on_device(self, inputs: Inputs, answer_tokens: int) -> Inputs:
        length = inputs["input_ids"].shape[1]
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context and length + answer_tokens > context:
            raise InputError(
                f"an image with its question and answer takes {length + answer_tokens:,} tokens, but the model's "
                f"context holds {context:,}. Shorten the question, or give the model fewer tiles."
            )
        weight = self.model.get_input_embeddings().weight
        return inputs | {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    def tower_to_run_once(self) -> nn.Module | None:
        # For a model that names none, transformers gives the whole model.
        tower: nn.Module = self.model.get_encoder(modality="image")
        return None if self.model.get_input_embeddings() in tower.modules() else tower

    def answer(self, image: Tensor, prompt: str, most_tokens: int) -> list[int]:
        inputs = self._on_device(self._prompting(image[None], [prompt]), most_tokens)
        with quiet():
            tokens = self.model.generate(
                **inputs, **GREEDY, max_new_tokens=most_tokens, eos_token_id=[*self.end_tokens], disable_compile=True
            )
        said: list[int] = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        return said

    def answer_logits(self, pixels: Tensor, prompts: list[str], answers: list[list[int]]) -> Tensor:
        prompted, longest = self._prompting(pixels, prompts), max(map(len, answers))
        starts = (prompted["attention_mask"].sum(1) - 1).tolist()
        # Gibberish may hold an image's placeholder, for which the model would look for one more image.
        places = [getattr(self.model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        fed = [[min(self.end_tokens) if each in places else each for each in answer[:-1]] for answer in answers]
        inputs = self._on_device(with_answers(prompted, fed), 1)
        kept = inputs["input_ids"].shape[1] - min(starts)
        plain = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        options = {"logits_to_keep": kept} if "logits_to_keep" in signature(plain.forward).parameters else {}
        layers = (each for each in self.model.modules() if isinstance(each, GradientCheckpointingLayer))
        with recomputing(layers, SHARE_OF_MEMORY_FOR_A_GRADIENT * total_memory(inputs["input_ids"].device)):
            logits = self.model(**inputs, **options, use_cache=False).logits[:, -kept:].float()
        rows = [logits[row, start - min(starts) :][:longest] for row, start in enumerate(starts)]
        if (penalty := self.model.generation_config.repetition_penalty or 1) != 1:
            triples = zip(rows, inputs["input_ids"].to(logits.device), starts, strict=True)
            rows = [_penalised(*each, float(penalty)) for each in triples]
        return torch.stack(rows)


def _check_is_adaptable(model: Any, processor: Any) -> None:
    name = type(model).__name__
    if not (hasattr(model, "generate") and hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise InputError(f"{name} must generate text, and come with the processor of both its images and its texts.")
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} has an encoder and a decoder, and only decoder-only models are adapted.")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"some of {name}'s weights are offloaded, and a gradient needs them all on its devices.")


def _penalised(logits: Tensor, tokens: Tensor, start: int, penalty: float) -> Tensor:
    """Greedy decoding keeps a repetition penalty, which many released configs have."""
    penalise: Any = RepetitionPenaltyLogitsProcessor(penalty)
    return torch.cat([penalise(tokens[None, : start + at + 1], row[None]) for at, row in enumerate(logits)])
