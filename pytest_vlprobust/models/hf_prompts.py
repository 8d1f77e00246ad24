"""A transformers processor, from float images and plain prompts to a model's inputs, with a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import to_pil_image

from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.models.loaders.hub import quiet
from pytest_vlprobust.runtime.model_input_images import to_levels
from pytest_vlprobust.units import LEVELS

Inputs = dict[str, Any]

# In levels: how far from a whole one a value may be through float32's rounding alone.
ON_THE_GRID = 1e-3
MOST_FLOAT_ERROR = 0.1
TRIAL_SIZE = (96, 128)


class Prompting:
    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        fault, name = self._fault_with_floats(), type(processor.image_processor).__name__
        self.why_no_gradient = fault and f'its image processor, {name}, {fault}. Load it with backend="torchvision"'

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _fault_with_floats(self) -> str | None:
        ramp = torch.linspace(0.2, 0.8, TRIAL_SIZE[1]).expand(1, 3, *TRIAL_SIZE)
        served = self._served(ramp, ["?"])
        try:
            smooth = self._smooth(ramp.clone().requires_grad_(), ["?"])
            errors = [(smooth[name] - served[name]).norm() / served[name].norm() for name in _with_gradient(smooth)]
        except Exception as error:  # NumPy, PIL and torch each have their own.
            return f"cuts it ({first_line(error)})"
        if not errors:
            return "cuts it"
        return None if max(errors) <= MOST_FLOAT_ERROR else "gives a float image other values than an 8-bit one"

    def _templated(self, prompt: str) -> str:
        for token in {*self.tokenizer.all_special_tokens} - {self.tokenizer.unk_token}:
            if token in prompt:
                raise InputError(f"the question {prompt[:80]!r} holds {token}, which is a control token. Take it out.")
        if not self.processor.chat_template:
            return f"{getattr(self.processor, 'image_token', '')}{prompt}"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        return str(self.processor.apply_chat_template([turn], add_generation_prompt=True))

    def _process(self, images: list[Any], prompts: list[str]) -> Inputs:
        texts, start = list(map(self._templated, prompts)), self.tokenizer.bos_token
        options: dict[str, Any] = {"add_special_tokens": False} if start and texts[0].startswith(start) else {}
        if len(texts) > 1:
            options |= {"padding": True, "padding_side": "right"}  # There, it moves no token's position.
        with quiet():
            found = self.processor(text=texts, images=[[each] for each in images], return_tensors="pt", **options)
        return {name: value for name, value in found.items() if name != "labels"}

    def _served(self, pixels: Tensor, prompts: list[str]) -> Inputs:
        return self._process(list(map(to_pil_image, to_levels(pixels.detach().clamp(0, 1)))), prompts)

    def _smooth(self, pixels: Tensor, prompts: list[str]) -> Inputs:
        return self._process(list(pixels * LEVELS), prompts)

    def __call__(self, pixels: Tensor, prompts: list[str]) -> Inputs:
        """An 8-bit image gets exactly the served values. Any other has none, and is not rounded as it is resized."""
        with torch.autocast("cpu", enabled=False):
            pixels = pixels.cpu()  # Where it is served. A GPU resizes otherwise, and has no Lanczos.
            if self.why_no_gradient:
                return self._served(pixels, prompts)
            levels = pixels.detach() * LEVELS
            if (levels - levels.round()).abs().max() > ON_THE_GRID:
                return self._smooth(pixels, prompts)
            served = self._served(pixels, prompts)
            smooth = self._smooth(pixels, prompts) if pixels.requires_grad else {}
        return served | {name: served[name] + (smooth[name] - smooth[name].detach()) for name in _with_gradient(smooth)}


def _with_gradient(inputs: Inputs) -> list[str]:
    return [name for name, value in inputs.items() if isinstance(value, Tensor) and value.requires_grad]


def with_answers(inputs: Inputs, answers: list[list[int]]) -> Inputs:
    """The inputs with these tokens after each prompt."""
    shape, starts, longest = inputs["input_ids"].shape, inputs["attention_mask"].sum(1).tolist(), max(map(len, answers))
    longer = {}
    for name, value in inputs.items():
        if not isinstance(value, Tensor) or value.is_floating_point() or value.shape[:2] != shape:
            continue
        longer[name] = functional.pad(value, (0, 0) * (value.dim() - 2) + (0, longest))
        # Types that mark no token of the prompt are for marking the answer, which alone is then read causally.
        marks_answers = name == "token_type_ids" and not value.any()
        for row, (start, answer) in enumerate(zip(starts, answers, strict=True)):
            like_the_last = 1 if marks_answers else value[row, start - 1]
            added = torch.tensor(answer, dtype=value.dtype) if name == "input_ids" else like_the_last
            longer[name][row, start : start + len(answer)] = added
    return inputs | longer
