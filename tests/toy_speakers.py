"""A generative model and a detector that are linear in the pixels, so that what breaks them is known exactly."""

import re

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from pytest_vlprobust import Dataset, Question, Sample
from pytest_vlprobust.data import Phrase
from tests import toys

WORDS = ["<end>", "yes", "no", "Yes", "the", "cat", "dog", "two", "2", "three", "hello", "there", "<other>"]
END = 0


class WordTokenizer:
    def encode(self, text, add_special_tokens):
        return [WORDS.index(word if word in WORDS else "<other>") for word in text.split()]

    def decode(self, tokens, skip_special_tokens):
        return " ".join(WORDS[token] for token in tokens)


def stripes(pixels, width):
    """It rises by 1 when columns this wide are made lighter and darker in turn by a level. It is 0 on `photo`."""
    signs = 1 - 2 * (torch.arange(pixels.shape[3], device=pixels.device) // width % 2)
    return 255 * (pixels * signs).mean((1, 2, 3))


def photo(number, size=(16, 16)):
    """Its rows are flat."""
    return toys.photo(number).crop((0, 0, 1, 16)).resize(size, 0)


class Speaker(nn.Module):
    """`script` gives, for the words so far, each next word's logit when clean and its slopes along two patterns."""

    tokenizer, end_tokens = WordTokenizer(), (END,)

    def __init__(self, script):
        super().__init__()
        self.script = script

    def _next(self, image, prompt, said):
        patterns = torch.stack([image.new_ones(()), stripes(image[None], 1)[0], stripes(image[None], 2)[0]])
        table = torch.zeros(len(WORDS), 3)
        table[:, 0] = -50
        # A number in the question is added to the lead of the script's first word.
        steps = self.script.get(self.tokenizer.decode(said, True), {"<end>": (0, 0, 0)})
        for word, row in steps.items():
            table[WORDS.index(word)] = torch.tensor(row)
        table[WORDS.index(next(iter(steps))), 0] += sum(map(float, re.findall(r"-?\d+", prompt)))
        return (table.to(image) + torch.arange(len(WORDS), device=image.device)[:, None] / 1e4) @ patterns

    def answer(self, image, prompt, most_tokens):
        said = []
        while len(said) < most_tokens and END not in said:
            said.append(int(self._next(image, prompt, said).argmax()))
        return said

    def answer_logits(self, pixels, prompts, answers):
        rows = [
            torch.stack([self._next(image, prompt, answer[:at]) for at in range(len(answer))])
            for image, prompt, answer in zip(pixels, prompts, answers, strict=True)
        ]
        return pad_sequence(rows, batch_first=True)


def yes_man():
    return Speaker({"": {"yes": (0, 0, 0), "no": (-0.5, 2, 0)}})


def questions(*leads, answer="yes"):
    """For `yes_man`, each holds to (lead + 0.5) / 2 levels. The images differ in size."""
    sizes = [(16, 16), (24, 12)]
    return Dataset(
        [
            Sample(f"q{n}", photo(n, sizes[n % 2]), questions=[Question(f"Is the picture sunny by {lead}?", (answer,))])
            for n, lead in enumerate(leads)
        ]
    )


class Detector(nn.Module):
    """Its first box is the left half, and its second the right. Stripes raise the second, or slide the first."""

    image_size = 16

    def __init__(self, raises=0.0, slides=0.0, boxes=2):
        super().__init__()
        self.raises, self.slides, self.boxes = raises, slides, boxes

    def locate(self, pixels, texts):
        push = stripes(pixels, 1)[:, None]
        moves = pixels.new_tensor([[self.slides, 0, 0, 0], [0, 0, 0, 0]])
        boxes = pixels.new_tensor([[0.5, 0, 8, 16], [8, 0, 8, 16]]) + push[:, None] * moves
        scores = pixels.new_tensor([2.5, 0]) + push * pixels.new_tensor([0, self.raises])
        return boxes[:, : self.boxes], scores[:, : self.boxes]


def left_halves():
    return Dataset([Sample("left", photo(0, (64, 32)), phrases=[Phrase("the left half", (0, 0, 32, 32))])])
