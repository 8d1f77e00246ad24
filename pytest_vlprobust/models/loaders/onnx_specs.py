"""`onnx:DIR[:VARIANT]`: an exported dual encoder, with the preprocessing and the tokenizer that are beside it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.hf_processors import ProcessorSteps
from pytest_vlprobust.models.hf_tokenizer import DualTokenizer
from pytest_vlprobust.models.immich_steps import ImmichImages, ImmichTexts
from pytest_vlprobust.models.loaders import hf_checkpoints
from pytest_vlprobust.models.loaders.hub import load_tokenizer, loading
from pytest_vlprobust.models.loaders.onnx_file_reading import read_encoder, read_whole
from pytest_vlprobust.models.loaders.onnx_layouts import find_export
from pytest_vlprobust.models.loaders.weight_files import file_digests
from pytest_vlprobust.models.onnx_dual import ImageSteps, OnnxDual, TextSteps

_TOKENIZER_EXTRAS = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "sentencepiece.bpe.model")


class _Surroundings(NamedTuple):
    """What a layout says about the encoders' inputs and outputs."""

    images: ImageSteps
    texts: TextSteps
    files: list[Path]
    image_outputs: list[str] | None = None
    text_outputs: list[str] | None = None


def load_onnx(spec: str) -> OnnxDual:
    export = find_export(spec)
    with loading(export.folder):
        around = _immich(export.folder) if export.is_immich else _transformers(export.folder)
        vision = read_encoder(export.image_encoder, "image", around.image_outputs)
        text = read_encoder(export.text_encoder, "text", around.text_outputs)
        files = {export.image_encoder, export.text_encoder, *around.files}
        files |= {Path(each.source).parent / name for each in (vision, text) for name in each.external_data}
        # By path, since immich gives both encoders one name.
        digests = {file.relative_to(export.folder).as_posix(): file_digests(file)[file.name] for file in sorted(files)}
        return OnnxDual(vision, text, around.images, around.texts, digests)


def _transformers(folder: Path) -> _Surroundings:
    files = [
        *_present(folder, "model config", "config.json"),
        *_present(folder, "preprocessor config", *hf_checkpoints.PROCESSOR_FILES),
        *_present(folder, "tokenizer", *hf_checkpoints.TOKENIZER_FILES, *_TOKENIZER_EXTRAS),
    ]
    for file in files:  # The library's errors would not say which is damaged.
        _read_json(file) if file.suffix == ".json" else read_whole(file)
    config = _read_json(files[0])
    kind = config.get("model_type")
    model_class = hf_checkpoints.dual_encoder_class(kind)
    if model_class is None:
        raise InputError(
            f"{files[0]} is of type {kind!r}. onnx: loads dual encoders, such as CLIP and SigLIP, "
            "with the whole model's config. Use py:MODULE:FACTORY for any other model."
        )
    with torch.device("meta"):
        weightless = model_class(model_class.config_class.from_dict(config))
    images = ProcessorSteps(hf_checkpoints.load_image_processor(str(folder)))
    texts = DualTokenizer(weightless, load_tokenizer(str(folder)))
    # SigLIP has no projection after its towers. Any other model's pooled output is outside the shared space.
    pooled = ["pooler_output"] if kind == "siglip" else []
    return _Surroundings(images, texts, files, ["image_embeds", *pooled], ["text_embeds", *pooled])


def _immich(folder: Path) -> _Surroundings:
    """immich's server reads each encoder's first output, whatever its name."""
    files = [
        *_present(folder, "model config", "config.json"),
        *_present(folder, "preprocessor config", "visual/preprocess_cfg.json"),
        *_present(folder, "tokenizer", "textual/tokenizer.json"),
        *_present(folder, "tokenizer config", "textual/tokenizer_config.json"),
    ]
    config_file, preprocessing_file, tokenizer_file, padding_file = files
    with _settings(preprocessing_file) as settings:
        images = ImmichImages(settings)
    with _settings(tokenizer_file):
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    with _settings(padding_file) as settings:
        pad_token = settings["pad_token"]
        if tokenizer.token_to_id(pad_token) is None:
            raise InputError(f"{tokenizer_file} lacks the pad_token of {padding_file}. Take both from one export.")
    with _settings(config_file) as settings:
        texts = ImmichTexts(tokenizer, pad_token, settings["text_cfg"])
    return _Surroundings(images, texts, files)


def _present(folder: Path, part: str, *names: str) -> list[Path]:
    if files := [folder / name for name in names if (folder / name).is_file()]:
        return files
    raise InputError(f"{folder} has no {part}, such as {names[0]}. Copy it from the model that was exported.")


@contextmanager
def _settings(file: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content. An error in using it names the file."""
    with loading(file):
        try:
            yield _read_json(file)
        except KeyError as error:
            raise InputError(f"{file} has no {error}. Copy it again from the model that was exported.") from error


def _read_json(file: Path) -> dict[str, Any]:
    content = read_whole(file)
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read as JSON. It may be cut short: download or copy it again.") from error
