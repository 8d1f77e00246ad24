"""`open_clip:...`: a released tag, a training checkpoint, a hub repository or a folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.tokenizer import HFTokenizer
from torch import nn

from pytest_vlprobust.errors import InputError, unknown
from pytest_vlprobust.models.hub import check_vocabulary, from_hub, loading
from pytest_vlprobust.models.open_clip_dual import OpenClipDual
from pytest_vlprobust.models.open_clip_settings import file_settings, run_settings, tag_settings
from pytest_vlprobust.models.weights import load_exactly, read_weights

_CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
# They scale the training loss, and no embedding depends on them.
_NOT_NEEDED = ("logit_scale", "logit_bias", "text.transformer.embeddings.position_ids")


def load_open_clip(target: str) -> nn.Module:
    first, _, rest = target.partition(":")
    if not rest:
        raise InputError(
            f"open_clip:{target} names no weights, and a random model is never judged. "
            "Write open_clip:ARCH:TAG_OR_FILE, open_clip:hf-hub:ID or open_clip:local-dir:DIR."
        )
    if first == "hf-hub":
        repository, _, name = rest.partition(":")
        file = _existing(name) if name else None
        folder = _snapshot(repository)
        _check_folder(folder, repository)
        settings = run_settings(f"hf-hub:{repository}", file) if file else None
        return _build(f"local-dir:{folder}", file or from_hub(_download_weights, repository), settings or {})
    if first == "local-dir":
        folder = Path(rest).expanduser()
        _check_folder(folder, rest)
        return _build(f"local-dir:{folder}", _weights_in(folder), {})
    return _load_architecture(first.replace("/", "-"), rest)


def _load_architecture(architecture: str, weights: str) -> nn.Module:
    if architecture not in open_clip.list_models():
        raise unknown("open_clip architecture", architecture, open_clip.list_models())
    _check_supported(architecture, open_clip.get_model_config(architecture))
    tag, _, name = weights.partition(":")
    if released := open_clip.get_pretrained_cfg(architecture, tag):
        settings = tag_settings(architecture, tag)
        return _build(architecture, _existing(name) if name else _download_release(released), settings)
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tags and tag.isidentifier() and len(tag) > 1 and not Path(weights).exists():
        raise unknown(f"{architecture} tag", tag, tags)
    file = _existing(weights)
    return _build(architecture, file, file_settings(architecture, file))


def _build(name: str, file: Path, settings: dict[str, Any]) -> nn.Module:
    """The weights are loaded here, since open_clip would resize what does not fit, and keep `_orig_mod.` prefixes."""
    config = open_clip.get_model_config(name)
    text = config.get("text_cfg") or {}
    weights = read_weights(file)
    if "hf_model_name" in text:
        from transformers import AutoConfig

        # open_clip reads this config without saying whether the repository's code may run.
        from_hub(AutoConfig.from_pretrained, text["hf_model_name"], trust_remote_code=False)
    with loading(file):
        tokenizer = _tokenizer(name, text, settings.get("force_context_length"))
        model = open_clip.create_model(name, load_weights=False, pretrained_text=False, **settings)
        weights = convert_state_dict(model, weights)
        if not hasattr(model, "positional_embedding"):
            weights = convert_to_custom_text_state_dict(weights)
        load_exactly(model, weights, file, ignored=_NOT_NEEDED)
        return OpenClipDual(model, tokenizer)


def _tokenizer(name: str, text: dict[str, Any], context_length: int | None) -> Any:
    source = text.get("hf_tokenizer_name")
    if not source:
        return open_clip.get_tokenizer(name, context_length=context_length)
    # From a folder, so that transformers does not ask the hub for files that an open_clip repository lacks.
    folders = [Path(name.removeprefix("local-dir:")), Path(source)]
    folder = next((each for each in folders if (each / "tokenizer_config.json").is_file()), None) or _snapshot(source)
    options = {**text.get("tokenizer_kwargs", {}), "trust_remote_code": False}
    length = context_length or text.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH)
    tokenizer = HFTokenizer(str(folder), length, tokenizer_mode=text.get("tokenizer_mode"), **options)
    check_vocabulary(tokenizer.tokenizer, source)
    return tokenizer


def _check_folder(folder: Path, name: str) -> None:
    if not (folder / _CONFIG).is_file():
        raise InputError(f"{name} has no {_CONFIG}. For a transformers model, write hf:{name}.")
    with loading(folder / _CONFIG):
        _check_supported(name, open_clip.get_model_config(f"local-dir:{folder}"))


def _check_supported(name: str, config: dict[str, Any]) -> None:
    image_input = open_clip.traits_from_config(config).image_input
    if image_input is open_clip.InputMode.NAFLEX:
        raise InputError(
            f"{name} is a NaFlex model, whose input size varies with the image, and a gate needs one size."
        )
    if image_input is open_clip.InputMode.NONE:
        raise InputError(f"{name} does not take images.")


def _existing(name: str) -> Path:
    file = Path(name).expanduser()
    if not file.is_file():
        hint = " Name one checkpoint in it, or write open_clip:local-dir:DIR." if file.is_dir() else ""
        raise InputError(f"there is no checkpoint file {file}.{hint}")
    return file


def _weights_in(folder: Path) -> Path:
    usual = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
    found = usual[:1] or sorted(
        file for file in folder.iterdir() if file.suffix in {".safetensors", ".bin", ".pt", ".pth"}
    )
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "none"
        raise InputError(f"{folder} must hold one weights file, such as {_WEIGHTS[0]}. It holds: {names}.")
    return found[0]


def _snapshot(repository: str) -> Path:
    """The repository's config and tokenizer."""
    return Path(from_hub(snapshot_download, repository, allow_patterns=_SMALL_FILES))


def _download_release(released: dict[str, Any]) -> Path:
    repository, _, file = released.get("hf_hub", "").rpartition("/")
    if repository:
        return from_hub(_download_weights, repository, names=(file,) if file else _WEIGHTS)
    with loading(released.get("url")):
        return Path(open_clip.download_pretrained(released))


def _download_weights(repository: str, local_files_only: bool, names: tuple[str, ...] = _WEIGHTS) -> Path:
    for name in names[:-1]:
        with suppress(HfHubHTTPError, FileNotFoundError):
            return Path(hf_hub_download(repository, name, local_files_only=local_files_only))
    return Path(hf_hub_download(repository, names[-1], local_files_only=local_files_only))
