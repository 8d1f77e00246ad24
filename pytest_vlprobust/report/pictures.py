"""The worst cases of a result, with their pictures as data URIs."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.units import LEVELS

CASES_SHOWN = 3
MID_GREY = 128
HEAT_OPACITY = 0.55
# Smaller images are enlarged on the page, where JPEG's blocks would show.
LARGEST_LOSSLESS = 128
LARGEST_SHOWN = 640


def worst_cases(result: Result, baseline: dict[str, Any] | None) -> list[dict[str, Any]]:
    """One query a sample: first those that the baseline's model survived."""
    new = [(each["sample"], each["kind"], each["index"]) for each in (baseline or {}).get("newly_broken", ())]
    by_name = {(query.sample, query.kind, query.index): query for query in (*result.queries, *result.unattacked)}
    newly_broken = [by_name[name] for name in new]
    chosen: dict[str, Query] = {}
    for query in (*newly_broken, *result.worst(CASES_SHOWN)):
        chosen.setdefault(query.sample, query)
    return [_case(result, query) | {"new": query in newly_broken} for query in [*chosen.values()][:CASES_SHOWN]]


def _case(result: Result, query: Query) -> dict[str, Any]:
    evidence = result.evidence(query)
    clean, attacked = evidence.clean_image, query.witness.image
    levels = attacked if attacked.dtype == np.uint8 else attacked * LEVELS
    pictures = [_picture("clean", as_image(clean))]
    if query.distance:
        stride = -(-max(clean.shape) // LARGEST_SHOWN)
        difference = levels[:, ::stride, ::stride].astype(np.float32) - clean[:, ::stride, ::stride]
        gain = (MID_GREY - 1) / max(float(np.abs(difference).max()), 1e-6)
        pictures += [
            _picture(f"attacked, by {result.spec.unit.show(query.distance)}", as_image(levels)),
            _picture(f"difference \N{MULTIPLICATION SIGN} {gain:.3g}", as_image(MID_GREY + gain * difference)),
        ]
    if evidence.rival_image is not None:
        pictures.append(_picture("retrieved instead", as_image(evidence.rival_image)))
    if evidence.clean_heat is not None and evidence.heat is not None:
        boxes = _boxes(query, evidence.window) if evidence.window else {}
        right = {name: box for name, box in boxes.items() if name == "right"}
        pictures += [
            _picture("Grad-CAM, clean", _heated(clean, evidence.clean_heat), right),
            _picture("Grad-CAM, attacked", _heated(levels, evidence.heat), boxes),
        ]
    described = ("sample", "kind", "right_clean", "expected", "answer", "clean_texts", "texts")
    of_task = {name: getattr(result.spec.task, name) for name in ("text_noun", "has_boxes")}
    return {name: getattr(query, name) for name in described} | of_task | {"pictures": pictures}


def as_image(levels: NDArray[Any]) -> Image.Image:
    """From 3 x H x W values in [0, 255]."""
    whole = levels if levels.dtype == np.uint8 else np.rint(levels).clip(0, LEVELS).astype(np.uint8)
    return Image.fromarray(whole.transpose(1, 2, 0))


def _picture(caption: str, image: Image.Image, boxes: dict[str, list[float]] | None = None) -> dict[str, Any]:
    image.thumbnail((LARGEST_SHOWN, LARGEST_SHOWN))
    kind, content = "png" if max(image.size) <= LARGEST_LOSSLESS else "jpeg", BytesIO()
    image.save(content, kind, quality=90, subsampling=0)
    source = f"data:image/{kind};base64,{b64encode(content.getvalue()).decode()}"
    return {"caption": caption, "source": source, "lossless": kind == "png", "boxes": boxes or {}}


def _heated(levels: NDArray[Any], heat: NDArray[Any]) -> Image.Image:
    image = as_image(levels)
    scaled = Image.fromarray((LEVELS * heat / max(heat.max(), 1e-20)).astype(np.float32))
    strength = scaled.resize(image.size, Image.Resampling.BICUBIC).convert("L")
    colours = ImageOps.colorize(strength, black="#10103a", mid="#c0307a", white="#ffee58")
    return Image.blend(image, colours, HEAT_OPACITY)


def _boxes(query: Query, window: tuple[int, int, int, int]) -> dict[str, list[float]]:
    """The right box and the chosen one, as percentages of the sides of what the model is shown."""
    origin, sides = np.array([*window[:2], 0, 0]), np.array(window[2:] * 2)
    return {
        name: (100 * (np.array(text[4:].split(","), float) - origin) / sides).tolist()
        for name, text in (("right", query.expected), ("chosen", query.answer))
        if text.startswith("box ")
    }
