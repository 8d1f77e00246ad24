"""Exports of transformers dual encoders, in the layouts of transformers.js, Optimum and immich."""

import json
import warnings
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from pytest_vlprobust.models.loaders.hub import quiet

IMAGE_AXES = {0: "images", 1: "channels", 2: "height", 3: "width"}
TEXT_AXES = {0: "texts", 1: "tokens"}


class _Function(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(model, function, inputs, outputs, file, dynamic=True):
    """`function` calls `model` on the values of `inputs`, and gives a tensor for each name in `outputs`."""
    axes = {name: IMAGE_AXES if value.dim() == 4 else TEXT_AXES for name, value in inputs.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Function(model, function).eval(),
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes if dynamic else None,
            opset_version=17,
            dynamo=False,
        )


def examples(model, batch=2):
    """Pixels and ids."""
    side, length = model.config.vision_config.image_size, model.config.text_config.max_position_embeddings
    return torch.zeros(batch, 3, side, side), torch.ones(batch, length, dtype=torch.long)


def export_transformers_js(hf_model, tokenizer, image_processor, folder):
    """A file for each tower in onnx/, with a dynamic batch."""
    folder = _save_configs(folder, hf_model.config, tokenizer, image_processor)
    pixels, ids = examples(hf_model)
    towers = [
        ("vision_model", hf_model.get_image_features, {"pixel_values": pixels}, "image_embeds"),
        ("text_model", hf_model.get_text_features, {"input_ids": ids}, "text_embeds"),
    ]
    for stem, features, inputs, embedding in towers:
        names = ["last_hidden_state", "pooler_output" if hf_model.config.model_type == "siglip" else embedding]
        export(hf_model, lambda given, run=features: run(given)[:2], inputs, names, folder / "onnx" / f"{stem}.onnx")


def export_optimum(hf_model, tokenizer, image_processor, folder):
    """One model.onnx with both towers, whose embeddings have unit length."""
    folder = _save_configs(folder, hf_model.config, tokenizer, image_processor)
    pixels, ids = examples(hf_model)
    inputs = {"input_ids": ids, "pixel_values": pixels}
    if hf_model.config.model_type != "siglip":
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, -1] = 0  # A full mask may be traced as none.
    outputs = ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]

    def both(*given):
        result = hf_model(**dict(zip(inputs, given, strict=True)))
        return tuple(result[name] for name in outputs)

    export(hf_model, both, inputs, outputs, folder / "model.onnx")


def export_immich(hf_model, tokenizer, image_processor, folder, batch=1):
    """visual/ and textual/, with a fixed batch and 32-bit ids. The tokenizer must save a tokenizer.json."""
    folder = Path(folder)
    pixels, ids = examples(hf_model, batch)
    towers = [
        ("visual", hf_model.get_image_features, "image", pixels),
        ("textual", hf_model.get_text_features, "text", ids.int()),
    ]
    for part, features, name, example in towers:

        def embed(given, features=features):
            return torch.nn.functional.normalize(features(given).pooler_output)

        export(hf_model, embed, {name: example}, [f"{name}_embedding"], folder / part / "model.onnx", dynamic=False)
    tokenizer.save_pretrained(folder / "textual")
    is_siglip = hf_model.config.model_type == "siglip"
    text = {"context_length": ids.shape[1]} | ({"tokenizer_kwargs": {"clean": "canonicalize"}} if is_siglip else {})
    (folder / "config.json").write_text(json.dumps({"text_cfg": text}))
    preprocessing = {
        "size": list(pixels.shape[2:]),
        "mean": image_processor.image_mean,
        "std": image_processor.image_std,
        "interpolation": "bicubic",
        "resize_mode": "squash" if is_siglip else "shortest",
    }
    (folder / "visual" / "preprocess_cfg.json").write_text(json.dumps(preprocessing))


def quantise(folder):
    """Add the `quantized` variant: 8-bit weights and activations in the matrix products that have weights."""
    for file in _plain_files(folder):
        # The MLPs' second layers read a few huge activations, which would leave the others no levels.
        second_layers = [node.name for node in onnx.load(file).graph.node if "/fc2/" in node.name]
        with quiet():
            quantize_dynamic(
                file,
                file.with_stem(f"{file.stem}_quantized"),
                op_types_to_quantize=["MatMul"],
                nodes_to_exclude=second_layers,
                per_channel=True,
                # Unsigned weights, since products with signed ones saturate on x86 CPUs without VNNI.
                weight_type=QuantType.QUInt8,
            )


def halve(folder, keep_io_types=True):
    """Add the `fp16` variant."""
    for file in _plain_files(folder):
        with quiet():
            halved = convert_float_to_float16(onnx.load(file), keep_io_types=keep_io_types)
        onnx.save(halved, file.with_stem(f"{file.stem}_fp16"))


def _plain_files(folder):
    return sorted(Path(folder).rglob("*model.onnx"))


def _save_configs(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return Path(folder)
