"""What an open_clip weights file does not say: the preprocessing and the activation that it was trained with."""

import warnings
from ast import literal_eval
from pathlib import Path
from typing import Any

import open_clip

from pytest_vlprobust.errors import InputError

_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_FORCED = ("force_quick_gelu", "force_custom_text", "force_image_size", "force_context_length")
_QUICK_GELU = "-quickgelu"


def tag_settings(architecture: str, tag: str) -> dict[str, Any]:
    """The arguments of `create_model` for a released checkpoint, or for a file that was fine-tuned from it."""
    released = open_clip.get_pretrained_cfg(architecture, tag)
    if released.get("quick_gelu", False) and not open_clip.get_model_config(architecture).get("quick_gelu", False):
        raise InputError(
            f"the {tag!r} weights need QuickGELU, and {architecture} would run them with GELU. "
            f"Write {architecture}{_QUICK_GELU} in its place."
        )
    return {"force_preprocess_cfg": _preprocessing(released)}


def file_settings(architecture: str, file: Path) -> dict[str, Any]:
    """The arguments of `create_model` for a file: as its training run recorded them, or else the architecture's."""
    if (recorded := run_settings(architecture, file)) is not None:
        return recorded
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    choices = [_preprocessing(open_clip.get_pretrained_cfg(architecture, tag)) for tag in tags]
    if any(choice != choices[0] for choice in choices):
        raise InputError(
            f"the released {architecture} models differ in preprocessing, and {file.name} does not say which it had. "
            f"Write open_clip:{architecture}:TAG:{file}, with the tag that it was fine-tuned from: {', '.join(tags)}."
        )
    if architecture + _QUICK_GELU in open_clip.list_models():
        warnings.warn(
            f"{file.name} is run with GELU. If it was fine-tuned from OpenAI's or other QuickGELU weights, write "
            f"{architecture}{_QUICK_GELU}. If not, keep the run's params.txt or write {architecture}:TAG:FILE.",
            stacklevel=1,
        )
    return {"force_preprocess_cfg": choices[0] if choices else {}}


def run_settings(model_name: str, file: Path) -> dict[str, Any] | None:
    """From the params.txt that open_clip's trainer writes beside its `checkpoints` folder."""
    folder = file.absolute().parent
    path = (folder.parent if folder.name == "checkpoints" else folder) / "params.txt"
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.is_file() else []
    params = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if not {"model", "pretrained"} <= params.keys():
        return None
    if params["model"].replace("/", "-") != model_name.replace("/", "-"):
        raise InputError(f"{path} says that this run trained {params['model']}, not {model_name}. Name that model.")
    preprocessing = _preprocessing(open_clip.get_pretrained_cfg(model_name, params["pretrained"]))
    overrides = {name: _value(params.get(f"image_{name}", "None")) for name in _PREPROCESSING}
    preprocessing |= {name: value for name, value in overrides.items() if value is not None}
    forced = {name: _value(params[name]) for name in _FORCED if name in params}
    return {"force_preprocess_cfg": preprocessing, **forced}


def _preprocessing(released: dict[str, Any]) -> dict[str, Any]:
    return {name: released[name] for name in _PREPROCESSING if name in released}


def _value(text: str) -> Any:
    """The trainer writes each value with `str`, so a string has no quotes."""
    try:
        return literal_eval(text)
    except (ValueError, SyntaxError):
        return text
