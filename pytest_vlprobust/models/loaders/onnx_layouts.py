"""Finding the two encoders' files in the folders that transformers.js, Optimum and immich publish."""

import re
from pathlib import Path
from typing import NamedTuple

from pytest_vlprobust.errors import InputError

_IMMICH = ("visual/model", "textual/model")
# The stems of the image and the text encoder, in each place. Files for one tower are preferred to one for both.
_LAYOUTS = {
    "onnx/": [("onnx/vision_model", "onnx/text_model"), ("onnx/model", "onnx/model")],
    "the folder itself": [("vision_model", "text_model"), ("model", "model")],
    "visual/ and textual/": [_IMMICH],
}
_PLAIN = ""


class Export(NamedTuple):
    folder: Path
    image_encoder: Path
    text_encoder: Path
    is_immich: bool


def find_export(spec: str) -> Export:
    """`spec` is DIR or DIR:VARIANT."""
    folder, asked = _folder_and_variant(spec)
    found = {place: pairs for place, pairs in _LAYOUTS.items() if any(_variants(folder, pair) for pair in pairs)}
    if not found:
        raise InputError(
            f"{folder} holds no ONNX dual encoder. It needs vision_model.onnx and text_model.onnx, or one model.onnx, "
            "in itself or in onnx/; or else visual/model.onnx and textual/model.onnx."
        )
    if len(found) > 1:
        raise InputError(f"{folder} holds exports in {' and in '.join(found)}. Move out those that are not meant.")
    (pairs,) = found.values()
    variant = _chosen(folder, asked, {each for pair in pairs for each in _variants(folder, pair)})
    stems = next(pair for pair in pairs if variant in _variants(folder, pair))
    image, text = (folder / (f"{stem}_{variant}.onnx" if variant else f"{stem}.onnx") for stem in stems)
    for tower, file in {"image": image, "text": text}.items():
        if not file.is_file():
            raise InputError(f"the {tower} encoder {file} is missing. Download or export both encoders in one variant.")
    return Export(folder, image, text, stems == _IMMICH)


def _folder_and_variant(spec: str) -> tuple[Path, str | None]:
    name, colon, variant = spec.rpartition(":")
    whole = not colon or Path(spec).expanduser().exists()
    folder = Path(spec if whole else name).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give the export's folder, which holds its config.json: onnx:DIR.")
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()}. Download or export the model to a folder first.")
    return folder, None if whole else variant


def _variants(folder: Path, stems: tuple[str, str]) -> set[str]:
    """Those in which either encoder is there."""
    return {
        match[1] or _PLAIN
        for stem in stems
        for file in folder.glob(f"{stem}*.onnx")
        if (match := re.fullmatch(f"{Path(stem).name}(?:_(.+))?", file.stem))
    }


def _chosen(folder: Path, asked: str | None, variants: set[str]) -> str:
    if asked is None and (_PLAIN in variants or len(variants) == 1):
        return min(variants)
    if asked is not None and asked in variants:
        return asked
    fault = "several variants and no plain files" if asked is None else f"no variant {asked!r}"
    choices = [f"onnx:{folder}:{each}" if each else f"onnx:{folder}" for each in sorted(variants)]
    raise InputError(f"{folder} has {fault}. Choose from:", choices)
