"""`hf:ID_OR_DIR`: a hub repository, a saved model, a Trainer checkpoint or a PEFT adapter."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, MODEL_MAPPING_NAMES
from transformers.utils.peft_utils import find_adapter_config_file

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.hf_dual import TransformersDual, is_dual_encoder
from pytest_vlprobust.models.loaders.hub import from_hub, load_pretrained, load_tokenizer, loading
from pytest_vlprobust.models.loaders.weight_files import check_keys

# These have a dual encoder's methods, but they give tokens, or embeddings that the model was not trained to compare.
_NOT_DUAL = ("blip", "blip-2", "flava", "owlv2", "owlvit")
_DETECTORS = {"owlv2": "Owlv2ForObjectDetection", "owlvit": "OwlViTForObjectDetection"}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class _Source(NamedTuple):
    """A folder, or a hub repository at a revision."""

    name: str
    revision: str | None = None


def load_transformers(name: str, **image_options: Any) -> nn.Module:
    """`image_options` change the settings of its image processor."""
    name = _checked_name(name)
    try:
        base = _adapter_base(name)
        weights = base or _Source(name)
        model_class = _model_class(*weights)
    except InputError as error:
        if Path(name).is_dir() or not str(error).startswith(f"cannot load {name}"):
            raise
        raise InputError(f"there is no folder {Path(name).absolute()}, and as a hub id: {error}") from error
    tokenizer = load_tokenizer(*_holder(_Source(name), base, TOKENIZER_FILES, "tokenizer"))
    processor_source = _holder(_Source(name), base, PROCESSOR_FILES, "image processor")
    processor = load_image_processor(*processor_source, **image_options)
    if issubclass(model_class, transformers.GenerationMixin):
        from pytest_vlprobust.models.hf_generative import TransformersGenerative

        load_both = transformers.AutoProcessor.from_pretrained
        both = from_hub(load_both, processor_source.name, revision=processor_source.revision, trust_remote_code=False)
        both.tokenizer, both.image_processor = tokenizer, processor
        model = load_pretrained(model_class, weights.name, revision=weights.revision, dtype="auto")
        # Too large to widen, and so not merged: PEFT adds the adapter's part in float32.
        return TransformersGenerative(_with_adapter(model, name) if base else model, both).eval()
    # An adapter is merged in float32, since half precision would round much of it away.
    model = load_pretrained(model_class, weights.name, revision=weights.revision, dtype="float32" if base else "auto")
    if base:
        with loading(name):
            model = _with_adapter(model, name).merge_and_unload(safe_merge=True).float().eval()
    if model.config.model_type in _DETECTORS:
        from pytest_vlprobust.models.hf_detector import TransformersDetector

        return TransformersDetector(model, tokenizer, processor)
    if model.config.model_type != "blip":
        return TransformersDual(model, tokenizer, processor)
    from pytest_vlprobust.models.blip import BlipRetrieval

    return BlipRetrieval(model, tokenizer, processor).eval()


def _checked_name(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"hf:{name} is a file. Give the folder that `save_pretrained` wrote: hf:{path.parent}.")
    if not path.is_dir():
        if path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
            raise InputError(f"there is no folder {path}.")
        return name
    if not _holds(path, ("config.json", "adapter_config.json")):
        steps = sorted(path.glob("checkpoint-*"), key=lambda step: (len(step.name), step.name))
        hint = f"Name one of its checkpoints, such as hf:{steps[-1]}." if steps else "Save it with `save_pretrained`."
        raise InputError(f"{path} holds no transformers model: it has no config.json. {hint}")
    return str(path)


def _holds(folder: Path, files: tuple[str, ...]) -> bool:
    return any((folder / file).is_file() for file in files)


def _model_class(name: str, revision: str | None) -> Any:
    # Read as plain data, so that a repository's own code is refused by its type and never offered a chance to run.
    config, _ = from_hub(transformers.PreTrainedConfig.get_config_dict, name, revision=revision)
    kind = config.get("model_type")
    if kind == "siglip2":
        raise InputError(
            f"{name} is a SigLIP 2 NaFlex model, whose input size varies with the image, and a gate needs one size. "
            "Use a fixed-resolution SigLIP 2, or wrap it for py:MODULE:FACTORY."
        )
    classes = {**MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, **_DETECTORS, "blip": "BlipForImageTextRetrieval"}
    model_class = dual_encoder_class(kind) or getattr(transformers, str(classes.get(str(kind))), None)
    if model_class is None or "AutoModel" in config.get("auto_map", {}):
        found = "a model that needs its own code, which is never run" if "auto_map" in config else f"of type {kind!r}"
        raise InputError(
            f"{name} is {found}. hf: loads dual encoders, such as CLIP and SigLIP, BLIP retrieval models, "
            "image-text-to-text models and OWL detectors. "
            "Use open_clip:hf-hub:ID for an open_clip repository, or py:MODULE:FACTORY for any other model."
        )
    return model_class


def dual_encoder_class(kind: object) -> Any:
    """The class for a config's `model_type`, or None if that is no dual encoder."""
    model_class = getattr(transformers, str(MODEL_MAPPING_NAMES.get(str(kind))), None)
    return model_class if is_dual_encoder(model_class) and kind not in _NOT_DUAL else None


def load_image_processor(name: str, revision: str | None = None, **options: Any) -> Any:
    load = transformers.AutoImageProcessor.from_pretrained
    return from_hub(load, name, revision=revision, trust_remote_code=False, **options)


def _holder(source: _Source, base: _Source | None, files: tuple[str, ...], part: str) -> _Source:
    """Where the tokenizer or the image processor is. A Trainer checkpoint or an adapter often has neither."""
    name, folder = source.name, Path(source.name)
    if not folder.is_dir():
        return source if base is None or from_hub(_hub_holds, name, files=files) else base
    if _holds(folder, files):
        return source
    if folder.resolve().name.startswith("checkpoint-") and _holds(folder.resolve().parent, files):
        return _Source(str(folder.resolve().parent))
    if base:
        return _holder(base, None, files, part)
    raise InputError(
        f"{name} has no {part}, and another model's would give other results. "
        f"Save the one it was trained with: AutoProcessor.from_pretrained(BASE_MODEL).save_pretrained({name!r})."
    )


def _hub_holds(name: str, files: tuple[str, ...], local_files_only: bool) -> bool:
    return any(transformers.utils.hub.has_file(name, file, local_files_only=local_files_only) for file in files)


def _adapter_base(name: str) -> _Source | None:
    """The model that a PEFT adapter was trained on, or None if this is no adapter."""
    if from_hub(find_adapter_config_file, name) is None:
        return None
    if find_spec("peft") is None:
        raise InputError(f"{name} is a PEFT adapter. Install this package with its `peft` extra to load it.")
    if _holds(Path(name), ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")):
        raise InputError(f"{name} holds both a whole model and a PEFT adapter. Move out the one that is not meant.")
    from peft import PeftConfig

    config = from_hub(PeftConfig.from_pretrained, name)
    if not config.base_model_name_or_path:
        raise InputError(f"{name} does not name its base model. Set base_model_name_or_path in adapter_config.json.")
    try:
        return _Source(_checked_name(config.base_model_name_or_path), config.revision)
    except InputError as error:
        raise InputError(f"the base model in {name}/adapter_config.json cannot be used: {error}") from error


def _with_adapter(model: Any, name: str) -> Any:
    import peft

    def adapt(name: str, local_files_only: bool) -> Any:
        config = peft.PeftConfig.from_pretrained(name, local_files_only=local_files_only)
        tuned = peft.PeftModel(model, config)
        # `PeftModel.from_pretrained` would drop this report, and with it any weight that found no place.
        report = tuned.load_adapter(name, "default", torch_device="cpu", local_files_only=local_files_only)
        # With bias="all", PEFT saves the bias of each of `modules_to_save` twice, and reads the other copy.
        unused = [key for key in report.unexpected_keys if not key.endswith(".modules_to_save.bias")]
        check_keys(name, missing=report.missing_keys, unused=unused)
        return tuned

    return from_hub(adapt, name)
