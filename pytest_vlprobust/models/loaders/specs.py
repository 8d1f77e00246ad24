"""The built-in model specs. Each library is imported only when a spec needs it."""

from importlib.util import find_spec
from typing import Any

from torch import nn

from pytest_vlprobust.errors import InputError, unknown

ALIASES = {
    "blip": "hf:Salesforce/blip-itm-base-flickr",
    "clip-cnn": "open_clip:RN101-quickgelu:openai",
    "clip-vit": "open_clip:ViT-B-16-quickgelu:openai",
    "owlvit": "hf:google/owlvit-base-patch32",
    "siglip": "hf:google/siglip-base-patch16-224",
    "siglip2": "hf:google/siglip2-base-patch16-224",
    "smolvlm": "hf:HuggingFaceTB/SmolVLM-256M-Instruct",
}
# As released, SmolVLM enlarges a photo and cuts it into 13 tiles.
_IMAGE_OPTIONS: dict[str, dict[str, Any]] = {"smolvlm": {"do_image_splitting": False, "size": {"longest_edge": 512}}}
_ALBEF_NAMES = ("albef", "albef-coco", "tcl")
_FORMS = {
    "albef": "albef:FILE",
    "albef-lavis": "albef-lavis:FILE",
    "hf": "hf:ID_OR_DIR",
    "onnx": "onnx:DIR[:VARIANT]",
    "open_clip": "open_clip:ARCH:TAG_OR_FILE",
    "py": "py:MODULE:FACTORY[:ARG]",
    "tcl": "tcl:FILE",
}


def pytest_vlp_load_model(spec: str, task: str) -> nn.Module:
    scheme, _, rest = ALIASES.get(spec, spec).partition(":")
    if spec not in _ALBEF_NAMES:
        if scheme not in _FORMS and "/" in scheme:
            raise InputError(f"unknown model {spec!r}. For a hub id or a transformers folder, write hf:{spec}.")
        if scheme not in _FORMS:
            raise unknown("model", spec, [*ALIASES, *_ALBEF_NAMES, *_FORMS.values()])
        if not rest:
            raise InputError(f"the model {spec!r} is incomplete. Write {_FORMS[scheme]}.")
    if scheme == "py":
        from pytest_vlprobust.models.loaders.python_factory import load_factory

        return load_factory(rest)
    if scheme == "hf":
        from pytest_vlprobust.models.loaders.hf_checkpoints import load_transformers

        return load_transformers(rest, **_IMAGE_OPTIONS.get(spec, {}))
    if scheme == "onnx":
        if missing := [name for name in ("onnxruntime", "onnx") if find_spec(name) is None]:
            raise InputError(f"{spec} needs {' and '.join(missing)}. Install this package with its `onnx` extra.")
        from pytest_vlprobust.models.loaders.onnx_specs import load_onnx

        return load_onnx(rest)
    if scheme == "open_clip":
        from pytest_vlprobust.models.loaders.open_clip_checkpoints import load_open_clip

        return load_open_clip(rest)
    from pytest_vlprobust.models.loaders.albef_specs import load_albef

    return load_albef(spec, task)
