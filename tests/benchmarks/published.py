"""The work that the published procedures do, written from their descriptions, as a baseline for timing.

Co-Attack takes each (image, caption) pair on its own, four at a time, in float32, with texts padded to full length.
It runs the text attack twice, masks every word to rank them, and leaves the weights' gradients on. With a fused
target, it encodes the image again for each masked word and each candidate.
"""

import torch
from torch.nn import functional

from pytest_vlprobust.perturbations.swappable_words import STOP_WORDS

BATCH = 4
EPS, STEPS, ALPHA = 2 / 255, 10, 3.0


def divergence(moved, reference):
    return functional.kl_div(moved.log_softmax(1), reference.softmax(1), reduction="none").sum(1)


@torch.no_grad()
def attack_texts(embed, masked_lm, images, captions):
    """`embed(images, texts)` gives one vector for each pair."""
    inputs = masked_lm.tokenizer(captions, padding="max_length", max_length=30, truncation=True, return_tensors="pt")
    predictions = masked_lm.model(**inputs.to(images.device)).logits.topk(10).indices.tolist()
    swapped = []
    for image, caption, original, likely in zip(images, captions, embed(images, captions), predictions, strict=True):
        words = caption.split()[:29]

        def harms(variants, image=image, original=original, size=BATCH):
            parts = [variants[start : start + size] for start in range(0, len(variants), size)]
            moved = torch.cat([embed(image.expand(len(part), -1, -1, -1), part) for part in parts])
            return divergence(moved, original.expand_as(moved))

        def with_word(at, word, words=words):
            return " ".join([*words[:at], word, *words[at + 1 :]])

        variants = [caption]
        for at in harms([with_word(at, "[UNK]") for at in range(len(words))]).argsort(descending=True).tolist():
            tokens = [masked_lm.vocabulary[token] for token in likely[at + 1]]
            usable = [token for token in tokens if token != words[at] and token not in STOP_WORDS and "##" not in token]
            if words[at] not in STOP_WORDS and usable:
                variants += [with_word(at, token) for token in usable]
                break
        swapped.append(variants[harms(variants, size=len(variants)).argmax()])
    return swapped


def attack_images(images, loss):
    change = torch.rand_like(images) * EPS
    for _ in range(STEPS):
        change.requires_grad_()
        loss(images + change).mean().backward()
        change = (images + (change.detach() + 1.25 * EPS / STEPS * change.grad.sign()).clamp(-EPS, EPS)).clamp(
            0, 1
        ) - images
    return images + change


def coattack(masked_lm, images, captions, *, of_images=None, of_texts=None, of_pairs=None):
    """By Eq. 6 given `of_pairs`, else by Eq. 7."""
    embed = of_pairs or (lambda _, texts: of_texts(texts))
    for start in range(0, len(captions), BATCH):
        clean, texts = images[start : start + BATCH], captions[start : start + BATCH]
        swapped = attack_texts(embed, masked_lm, clean, texts)
        with torch.no_grad():
            if of_pairs:
                first, second = of_pairs(clean, swapped), of_pairs(clean, texts)
            else:
                first, second = of_images(clean), functional.normalize(of_texts(swapped))

        def loss(pixels, swapped=swapped, first=first, second=second):
            moved = of_pairs(pixels, swapped) if of_pairs else of_images(pixels)
            return divergence(moved, first) + ALPHA * divergence(
                moved if of_pairs else functional.normalize(moved), second
            )

        attack_images(clean, loss)
        attack_texts(embed, masked_lm, clean, texts)


@torch.no_grad()
def recalls_one_query_at_a_time(model, images, captions, owners):
    """TR@1 and IR@1. Each query fuses its own shortlist, with an image's tokens repeated for each text."""
    model = model.for_task("retrieval", padded=True)
    tokens = torch.cat([model.image_tokens(part) for part in images.split(32)])
    states, mask = model.text_tokens(captions)
    cosines = model.pool_image(tokens) @ model.encode_text(captions).T

    def winner(shortlist, images, texts):
        return shortlist[
            model.match_logit(model.fuse(tokens[images], states[texts], mask[texts])[:, 0]).argmax()
        ].item()

    hits = {"TR@1": [], "IR@1": []}
    for image, row in enumerate(cosines):
        shortlist = row.topk(min(model.rerank_depth, len(row))).indices
        hits["TR@1"].append(owners[winner(shortlist, torch.full_like(shortlist, image), shortlist)] == image)
    for text, column in enumerate(cosines.T):
        shortlist = column.topk(min(model.rerank_depth, len(column))).indices
        hits["IR@1"].append(winner(shortlist, shortlist, torch.full_like(shortlist, text)) == owners[text])
    return {name: sum(found) / len(found) for name, found in hits.items()}


class ZeroShot(torch.nn.Module):
    """A dual encoder as the classifier that attack libraries expect."""

    def __init__(self, model, data):
        super().__init__()
        self.model = model
        with torch.no_grad():
            prompts = [template.format(name) for name in data.classes for template in data.templates]
            by_class = functional.normalize(model.encode_text(prompts)).unflatten(0, (len(data.classes), -1))
        self.classes = functional.normalize(by_class.mean(1))
        self.labels = torch.tensor([data.classes.index(sample.label) for sample in data], device=by_class.device)
        self.eval()

    def forward(self, pixels):
        return 100 * functional.normalize(self.model.encode_image(pixels)) @ self.classes.T
