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

MID_GREY = 128
HEAT_OPACITY = 0.55
# Smaller images are enlarged on the page, where JPEG's blocks would show.
LARGEST_LOSSLESS = 128
LARGEST_SHOWN = 640


def worst_cases(result: Result, worst: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A record's `worst`, with all else that the page shows of each."""
    of_task = {name: getattr(result.spec.task, name) for name in ("text_noun", "has_boxes")}
    pairs = zip(worst, result.named(worst), strict=True)
    return [case | of_task | {"pictures": _pictures(result, query)} for case, query in pairs]


def _pictures(result: Result, query: Query) -> list[dict[str, Any]]:
    evidence = result.evidence(query)
    clean, attacked = evidence.clean_image, query.witness.image
    levels = attacked if attacked.dtype == np.uint8 else attacked * LEVELS
    boxes = _boxes(query, evidence.window) if evidence.window else {}
    right = {name: box for name, box in boxes.items() if name == "right"}
    heat_maps = []
    if evidence.clean_heat is not None and evidence.heat is not None:
        heat_maps = [
            _picture("Grad-CAM, clean", _heated(clean, evidence.clean_heat), right),
            _picture("Grad-CAM, attacked", _heated(levels, evidence.heat), boxes),
        ]
        boxes = right = {}  # The heat maps have them.
    pictures = [_picture("clean", as_image(clean), right if query.distance else boxes)]
    if query.distance:
        stride = -(-max(clean.shape) // LARGEST_SHOWN)
        difference = levels[:, ::stride, ::stride].astype(np.float32) - clean[:, ::stride, ::stride]
        gain = (MID_GREY - 1) / max(float(np.abs(difference).max()), 1e-6)
        pictures += [
            _picture(f"attacked, by {result.spec.unit.show(query.distance)}", as_image(levels), boxes),
            _picture(f"difference \N{MULTIPLICATION SIGN} {gain:.3g}", as_image(MID_GREY + gain * difference)),
        ]
    if evidence.rival_image is not None:
        pictures.append(_picture("retrieved instead", as_image(evidence.rival_image)))
    return pictures + heat_maps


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
