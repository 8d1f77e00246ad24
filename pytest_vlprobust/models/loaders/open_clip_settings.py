"""What an open_clip weights file does not say: the preprocessing and the activation that it was trained with."""

from ast import literal_eval
from pathlib import Path
from typing import Any

import open_clip

from pytest_vlprobust.errors import InputError

GELU, QUICK_GELU = "-gelu", "-quickgelu"
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_FORCED = ("force_custom_text", "force_image_size", "force_context_length")
# The trainer gained this option in 2.29, the release in which `--pretrained openai` stopped building QuickGELU.
_OPTION_OF_LATER_TRAINERS = "cache_dir"


def release_settings(architecture: str, tag: str) -> dict[str, Any]:
    """The arguments of `create_model` for a released checkpoint."""
    released = open_clip.get_pretrained_cfg(architecture, tag)
    if released.get("quick_gelu", False) and not _builds_quick_gelu(architecture):
        raise InputError(
            f"the {tag!r} weights need QuickGELU, and {architecture} would run them with GELU. "
            f"Write {architecture}{QUICK_GELU} in its place."
        )
    return {"force_preprocess_cfg": _preprocessing(released)}


def file_settings(name: str, tag: str | None, file: Path) -> dict[str, Any]:
    """The same for a file: as its training run recorded them, or else as the tag or the architecture has them."""
    architecture = name.removesuffix(GELU)
    if (recorded := run_settings(architecture, file, tag)) is not None:
        check_activation(name, recorded["force_quick_gelu"], "params.txt")
        return recorded
    if tag and name.endswith(GELU):
        return {"force_preprocess_cfg": _preprocessing(open_clip.get_pretrained_cfg(architecture, tag))}
    if tag:
        return release_settings(architecture, tag)
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    choices = [_preprocessing(open_clip.get_pretrained_cfg(architecture, each)) for each in tags]
    if any(choice != choices[0] for choice in choices):
        raise InputError(
            f"the released {architecture} models differ in preprocessing, and {file.name} does not say which it had. "
            f"Write open_clip:{architecture}:TAG:{file}, with the tag that it was fine-tuned from: {', '.join(tags)}."
        )
    if name + QUICK_GELU in open_clip.list_models():
        raise InputError(
            f"{file.name} does not say which activation it was trained with, and the wrong one gives another model. "
            f"Write open_clip:{name}{QUICK_GELU}:{file} if it was fine-tuned from OpenAI's or other QuickGELU weights, "
            f"or else open_clip:{name}{GELU}:{file}. Or keep the run's params.txt beside it."
        )
    return {"force_preprocess_cfg": choices[0] if choices else {}}


def check_activation(name: str, is_quick: bool, record: str) -> None:
    """A plain name goes with either activation. One that states it must agree with the record."""
    if name.endswith(GELU if is_quick else QUICK_GELU):
        activation = "QuickGELU" if is_quick else "GELU"
        raise InputError(f"the {record} beside the weights says {activation}, unlike {name}. Write {_plain(name)}.")


def check_config(name: str, tag: str | None, config: dict[str, Any], record: str) -> None:
    """A config beside the weights is followed, so what the spec says must agree with it."""
    check_activation(name, config["model_cfg"].get("quick_gelu", False), record)
    if tag:
        defaults = vars(open_clip.transform.PreprocessCfg())
        theirs = defaults | config.get("preprocess_cfg", {})
        released = defaults | _preprocessing(open_clip.get_pretrained_cfg(name.removesuffix(GELU), tag))
        if differing := [key for key in _PREPROCESSING if _as_list(theirs[key]) != _as_list(released[key])]:
            raise InputError(f"the {record} beside the weights has another {differing[0]} than {tag!r}. Leave one out.")


def run_settings(model_name: str, file: Path, tag: str | None = None) -> dict[str, Any] | None:
    """From the params.txt that open_clip's trainer writes beside its `checkpoints` folder."""
    folder = file.absolute().parent
    path = (folder.parent if folder.name == "checkpoints" else folder) / "params.txt"
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else []
    params = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if not {"model", "pretrained"} <= params.keys():
        return None
    trained = params["model"].replace("/", "-")
    if _plain(trained) != _plain(model_name.replace("/", "-")):
        raise InputError(f"{path} says that this run trained {params['model']}, not {model_name}. Name that model.")
    released = open_clip.get_pretrained_cfg(trained, params["pretrained"])
    preprocessing = _preprocessing(released or open_clip.get_pretrained_cfg(model_name, tag or ""))
    overrides = {name: _value(params.get(f"image_{name}", "None")) for name in _PREPROCESSING}
    preprocessing |= {name: value for name, value in overrides.items() if value is not None}
    is_quick = (
        params.get("force_quick_gelu") == "True"
        or (params["pretrained"].lower() == "openai" and _OPTION_OF_LATER_TRAINERS not in params)
        or (trained in open_clip.list_models() and _builds_quick_gelu(trained))
    )
    forced = {name: _value(params[name]) for name in _FORCED if name in params}
    return {"force_preprocess_cfg": preprocessing, "force_quick_gelu": is_quick, **forced}


def _builds_quick_gelu(architecture: str) -> bool:
    return bool(open_clip.get_model_config(architecture).get("quick_gelu", False))


def _plain(name: str) -> str:
    return name.removesuffix(GELU).removesuffix(QUICK_GELU)


def _preprocessing(released: dict[str, Any]) -> dict[str, Any]:
    return {name: released[name] for name in _PREPROCESSING if name in released}


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _value(text: str) -> Any:
    """The trainer writes each value with `str`, so a string has no quotes."""
    try:
        return literal_eval(text)
    except ValueError, SyntaxError:
        return text
