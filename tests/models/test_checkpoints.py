"""What training leaves on disk loads as the model that was trained, or is refused by name."""

import json
from argparse import Namespace
from hashlib import sha256
from pathlib import Path

import huggingface_hub
import numpy as np
import open_clip
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_vlprobust import evaluate, load_model
from pytest_vlprobust.errors import InputError
from tests import toys
from tests.models import dual_builders as build
from tests.models.dual_builders import assert_same, embeddings

HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5), "resize_mode": "squash"}


@pytest.fixture(autouse=True)
def tiny_architectures(monkeypatch):
    """The releases of `Tiny` differ in activation, and those of `Tiny-Mixed` in preprocessing."""
    config = {"embed_dim": 32, "vision_cfg": build.VIT, "text_cfg": build.TEXT}
    plain, quick, halves = (open_clip.pretrained._pcfg(**each) for each in ({}, {"quick_gelu": True}, HALVES))
    for name, tags in {
        "Tiny": {"laion": plain, "openai": quick},
        "Tiny-quickgelu": {"openai": quick},
        "Tiny-SigLIP": {"webli": halves},
        "Tiny-Mixed": {"laion": plain, "webli": halves},
    }.items():
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config | {"quick_gelu": "quickgelu" in name})
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, name, tags)
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda *_, **__: build.simple_tokenizer())  # Slow to build.


def trained(architecture="Tiny-quickgelu", **options):
    return build.randomised(open_clip.create_model(architecture, **options))


def assert_loads_as(spec, library):
    model = load_model(spec)
    assert {(weight.dtype, weight.device.type) for weight in model.parameters()} == {(torch.float32, "cpu")}
    assert not any(module.training for module in model.modules())
    if isinstance(library, tuple):
        assert_same(embeddings(model), build.transformers_embeddings(*library))
    else:
        assert_same(embeddings(model), build.open_clip_embeddings(library, build.simple_tokenizer()))


def assert_refused(spec, message):
    with pytest.raises(InputError, match=message):
        load_model(spec)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints" / "epoch_3.pt"


class TestOpenClip:
    @pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
    def test_a_training_checkpoint(self, file, prefix):
        library = trained()
        optimiser = torch.optim.AdamW(library.visual.parameters())
        library.encode_image(torch.ones(1, 3, 32, 32)).sum().backward()
        optimiser.step()
        weights = {prefix + key: value for key, value in library.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": weights, "optimizer": optimiser.state_dict(), "args": Namespace()}, file)
        assert_loads_as(f"open_clip:Tiny-quickgelu:{file}", library)

    def test_one_compiled_tower(self, file):
        library = trained()
        torch.save({key.replace("visual.", "visual._orig_mod."): w for key, w in library.state_dict().items()}, file)
        assert_loads_as(f"open_clip:Tiny-quickgelu:{file}", library)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_safetensors(self, tmp_path, dtype):
        library = trained().to(dtype)
        save_file(library.state_dict(), tmp_path / "tuned.safetensors")
        assert_loads_as(f"open_clip:Tiny-quickgelu:{tmp_path}/tuned.safetensors", library.float())

    def test_a_file_gets_its_architectures_preprocessing(self, file):
        library = trained("Tiny-SigLIP", force_preprocess_cfg=HALVES)
        torch.save(library.state_dict(), file)
        assert_loads_as(f"open_clip:Tiny-SigLIP:{file}", library)

    def test_a_tag_is_asked_for_where_releases_differ(self, file):
        library = trained("Tiny-Mixed", force_preprocess_cfg=HALVES)
        torch.save(library.state_dict(), file)
        assert_refused(f"open_clip:Tiny-Mixed:{file}", "differ in preprocessing.*Tiny-Mixed:TAG:.*laion, webli")
        assert_loads_as(f"open_clip:Tiny-Mixed:webli:{file}", library)

    def test_quickgelu_weights_are_never_run_with_gelu(self, file):
        torch.save(trained().state_dict(), file)
        assert_refused("open_clip:ViT-B-16:openai", "need QuickGELU.*ViT-B-16-quickgelu")
        assert_refused(f"open_clip:Tiny:openai:{file}", "need QuickGELU")

    def test_an_activation_is_never_guessed(self, file):
        library = trained("Tiny")
        torch.save(library.state_dict(), file)
        assert_refused(f"open_clip:Tiny:{file}", "which activation.*Tiny-quickgelu:.*Tiny-gelu:")
        for name in ("Tiny-gelu", "Tiny:laion", "Tiny-gelu:openai"):
            assert_loads_as(f"open_clip:{name}:{file}", library)

    @pytest.mark.parametrize(
        ("params", "built"),
        [
            ("model: Tiny\npretrained: openai", "Tiny-quickgelu"),
            ("model: Tiny\npretrained: OpenAI", "Tiny-quickgelu"),
            ("model: Tiny\npretrained: openai\ncache_dir: None", "Tiny"),
            ("model: Tiny\npretrained: laion", "Tiny"),
            ("model: Tiny-quickgelu\npretrained: openai\ncache_dir: None", "Tiny-quickgelu"),
        ],
    )
    def test_the_activation_is_the_one_that_the_trainer_built(self, file, params, built):
        library = trained(built)
        torch.save(library.state_dict(), file)
        (file.parents[1] / "params.txt").write_text(f"force_quick_gelu: False\n{params}\n")
        right, wrong = ("-quickgelu", "-gelu") if "quick" in built else ("-gelu", "-quickgelu")
        for name in ("Tiny", f"Tiny{right}", "Tiny:openai"):
            assert_loads_as(f"open_clip:{name}:{file}", library)
        assert_refused(f"open_clip:Tiny{wrong}:{file}", "params.txt beside the weights says")

    def test_a_config_beside_the_weights_is_followed(self, tmp_path):
        library = build.open_clip_folder(tmp_path, "vit", **HALVES)
        torch.save(library.state_dict(), file := tmp_path / "tuned.pt")
        assert_loads_as(f"open_clip:Tiny:{file}", library)
        assert_refused(f"open_clip:Tiny-gelu:{file}", "open_clip_config.json beside the weights says QuickGELU")
        assert_refused(f"open_clip:Tiny:laion:{file}", "has another mean than 'laion'")

    @pytest.mark.parametrize(
        "layout",
        [
            lambda tower: tower,
            lambda tower: {f"module.visual.{key}": value for key, value in tower.items()},
            lambda tower: {"epoch": 10, "state_dict": {}, "vision_encoder_state_dict": tower},
        ],
    )
    def test_an_image_tower_alone_goes_over_its_release(self, file, tmp_path, monkeypatch, layout):
        library = trained()
        torch.save(library.state_dict(), release := tmp_path / "release.pt")
        monkeypatch.setattr(open_clip, "download_pretrained", lambda _: release)
        build.randomised(library.visual, seed=1)
        torch.save(layout(tower := library.visual.state_dict()), file)
        assert_loads_as(f"open_clip:Tiny-quickgelu:openai:{file}", library)
        assert_refused(f"open_clip:Tiny-quickgelu:{file}", "image tower alone.*ARCH:TAG:")
        del tower["proj"]
        torch.save(layout(tower), file)
        assert_refused(f"open_clip:Tiny-quickgelu:openai:{file}", r"1 missing \(visual.proj\)")

    def test_numpys_numbers_and_paths_beside_the_weights(self, file):
        library = trained()
        rest = {"lr": np.float64(1e-3), "best": np.float32(0.4), "step": np.int64(3), "done": np.bool_(True)}
        rest |= {"random": np.random.RandomState(0).get_state(), "args": Namespace(out=Path("logs"))}
        torch.save({"state_dict": library.state_dict()} | rest, file)
        with torch.serialization.safe_globals([Namespace]):
            assert_loads_as(f"open_clip:Tiny-quickgelu:{file}", library)
            assert Namespace in torch.serialization.get_safe_globals()
        torch.save({"state_dict": library.state_dict(), "objects": np.array([{}])}, file)
        assert_refused(f"open_clip:Tiny-quickgelu:{file}", "cannot be read as weights|Python object")

    def test_the_files_digest_is_in_the_provenance(self, file):
        torch.save(trained().state_dict(), file)
        result = evaluate(f"open_clip:Tiny-quickgelu:{file}", toys.data(3), attack="noise")
        assert result.provenance["files"] == {file.name: f"sha256:{sha256(file.read_bytes()).hexdigest()}"}

    @pytest.mark.filterwarnings("error")
    def test_the_runs_own_record_is_followed(self, file):
        forced = {"force_quick_gelu": True, "force_image_size": [24, 40], "force_custom_text": True}
        library = trained("Tiny-Mixed", **forced, force_preprocess_cfg=HALVES | {"std": [0.1, 0.2, 0.3]})
        torch.save({"state_dict": library.state_dict()}, file)
        params = {"model": "Tiny-Mixed", "pretrained": "webli", "image_mean": None, "image_std": [0.1, 0.2, 0.3]}
        params |= forced | {"image_interpolation": "bicubic", "force_context_length": None}
        (file.parents[1] / "params.txt").write_text("".join(f"{name}: {value}\n" for name, value in params.items()))
        assert_loads_as(f"open_clip:Tiny-Mixed:{file}", library)
        assert_refused(f"open_clip:Tiny-quickgelu:{file}", "trained Tiny-Mixed, not Tiny-quickgelu")

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda weights: weights.update({"visual.lora_A": torch.ones(2)}), r"1 not used \(visual.lora_A\).*Merge"),
            (lambda weights: weights.pop("visual.proj"), r"1 missing \(visual.proj\)"),
            (lambda weights: weights.update({"visual.positional_embedding": torch.ones(26, 32)}), "1 of another shape"),
            (lambda weights: weights.update(dict.fromkeys(weights, 3)), "holds no state dict"),
        ],
    )
    def test_weights_that_are_not_the_models(self, file, change, message):
        weights = trained().state_dict()
        change(weights)
        torch.save(weights, file)
        assert_refused(f"open_clip:Tiny-quickgelu:{file}", message)

    def test_the_sigmoid_losss_bias_does_no_harm(self, file):
        library = trained(init_logit_bias=-10)
        torch.save(library.state_dict(), file)
        assert_loads_as(f"open_clip:Tiny-quickgelu:{file}", library)

    def test_damaged_files(self, file):
        torch.save(trained().state_dict(), file)
        for content in (file.read_bytes()[:5000], b"version https://git-lfs.github.com/spec/v1\n", b""):
            file.write_bytes(content)
            assert_refused(f"open_clip:Tiny-quickgelu:{file}", "epoch_3.pt cannot be read as weights")

    def test_code_in_a_checkpoint_is_not_run(self, file, tmp_path):
        class Touch:
            def __reduce__(self):
                return Path.touch, (tmp_path / "ran",)

        torch.save({"state_dict": trained().state_dict(), "extra": Touch()}, file)
        assert_refused(f"open_clip:Tiny-quickgelu:{file}", "holds a Python object")
        assert not (tmp_path / "ran").exists()

    def test_a_folder(self, tmp_path):
        library = build.open_clip_folder(tmp_path, "wide", **HALVES)
        spec = f"open_clip:local-dir:{tmp_path}"
        assert_refused(spec, "must hold one weights file.*none")
        torch.save(library.state_dict(), tmp_path / "a.pt")
        assert_loads_as(spec, library)
        torch.save({}, tmp_path / "b.pt")
        assert_refused(spec, r"It holds: a\.pt, b\.pt")

    def test_naflex_is_refused_by_name(self):
        name = next(name for name in open_clip.list_models() if "SigLIP2-naflex" in name)
        assert_refused(f"open_clip:{name}:webli", "NaFlex")


def saved(parts, folder):
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


def edit_weights(file, change):
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file(change(weights), file, metadata={"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def parts():
    return build.hf_parts("hf-siglip")


class TestTransformers:
    @pytest.mark.parametrize(("kind", "dtype"), [("hf-clip", torch.float16), ("hf-siglip", torch.bfloat16)])
    def test_half_precision_and_a_whole_processor(self, tmp_path, kind, dtype):
        model, tokenizer, processor = build.hf_parts(kind)
        whole = transformers.CLIPProcessor if kind == "hf-clip" else transformers.SiglipProcessor
        spec = saved([model.to(dtype), whole(processor, tokenizer)], tmp_path)
        loaded = load_model(spec)
        assert {weight.dtype for weight in loaded.parameters()} == {dtype}
        assert all(torch.equal(ours, model.state_dict()[name]) for name, ours in loaded.model.state_dict().items())
        result = evaluate(loaded, "sample", attack="margin", steps=1, samples=1, direction="TR", device="cpu")
        assert "judged in" in str(result.notes)

    def test_a_trainer_run(self, tmp_path, parts):
        model, tokenizer, processor = parts
        rows = [{"pixel_values": torch.full((3, 32, 32), at / 2), "input_ids": torch.full((24,), at)} for at in (0, 1)]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
        )

        def collate(rows):
            return transformers.default_data_collator(rows) | {"return_loss": True}

        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows).train()
        assert_refused(f"hf:{tmp_path}", "Name one of its checkpoints, such as .*checkpoint-2")
        assert_refused(f"hf:{tmp_path}/checkpoint-2", "has no tokenizer.*save_pretrained")
        tokenizer.save_pretrained(tmp_path)
        assert_refused(f"hf:{tmp_path}/checkpoint-2", "has no image processor")
        processor.save_pretrained(tmp_path)
        assert_loads_as(f"hf:{tmp_path}/checkpoint-2", (model.eval(), tokenizer, processor))

    @pytest.mark.parametrize(
        "change",
        [
            lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()},
            lambda weights: {f"module.{key}": value for key, value in weights.items()},
            lambda weights: weights | {"text_model.embeddings.position_ids": torch.arange(24)[None]},
        ],
    )
    def test_harmless_leftovers(self, tmp_path, parts, change):
        spec = saved(parts, tmp_path)
        edit_weights(tmp_path / "model.safetensors", change)
        assert_loads_as(spec, parts)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda weights: weights | {"text_model.head.lora_A.weight": torch.ones(2)}, "1 not used .*Merge the LoRA"),
            (lambda weights: {key: value for key, value in weights.items() if "probe" not in key}, "1 missing"),
            (lambda weights: weights | {"text_model.head.bias": torch.ones(2)}, "1 of another shape"),
        ],
    )
    def test_weights_that_are_not_the_models(self, tmp_path, parts, change, message):
        spec = saved(parts, tmp_path)
        edit_weights(tmp_path / "model.safetensors", change)
        assert_refused(spec, message)

    def test_no_weights(self, tmp_path, parts):
        assert_refused(saved([parts[0].config, *parts[1:]], tmp_path), "cannot load .*model.safetensors")

    def test_a_tokenizer_with_no_vocabulary(self, tmp_path, parts):
        spec = saved([parts[0], parts[2]], tmp_path)
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')
        assert_refused(spec, "tokenizer files are missing")

    @pytest.mark.parametrize(("kind", "message"), [("siglip2", "SigLIP 2 NaFlex"), ("bert", "of type 'bert'")])
    def test_other_kinds_are_refused_by_name(self, tmp_path, kind, message):
        assert_refused(saved([transformers.AutoConfig.for_model(kind)], tmp_path), message)

    @pytest.mark.parametrize(
        ("name", "changes"),
        [
            ("config.json", {"auto_map": {"AutoModel": "own.Own"}}),
            ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}),
            (
                "preprocessor_config.json",
                {"auto_map": {"AutoImageProcessor": "own.Own"}, "image_processor_type": "Own"},
            ),
        ],
    )
    def test_code_in_a_repository_is_not_run(self, tmp_path, parts, name, changes):
        spec = saved(parts, tmp_path)
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        edit_json(tmp_path / name, **changes)
        assert_refused(spec, "code")
        assert not (tmp_path / "ran").exists()

    def test_blip_is_loaded_with_the_same_checks(self, tmp_path):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "cat"]
        tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
        config = transformers.BlipConfig(
            text_config=build.LAYERS | {"vocab_size": 10}, vision_config=build.LAYERS | {"image_size": 32}
        )
        model = transformers.BlipForImageTextRetrieval(config)
        spec = saved([model, tokenizer, transformers.BlipImageProcessor(size={"height": 32, "width": 32})], tmp_path)
        assert type(load_model(spec)).__name__ == "BlipRetrieval"
        edit_weights(
            tmp_path / "model.safetensors", lambda weights: {k: w for k, w in weights.items() if "itm" not in k}
        )
        assert_refused(spec, r"2 missing \(itm_head")


class TestPeft:
    @pytest.fixture
    def tuned(self, request, tmp_path, parts):
        saved(parts, tmp_path / "base")
        base = transformers.SiglipModel.from_pretrained(tmp_path / "base")
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], **getattr(request, "param", {}))
        model = peft.get_peft_model(base, config).eval()
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
        model.save_pretrained(tmp_path / "adapter")
        return model

    @pytest.mark.parametrize(
        "tuned", [{}, {"use_dora": True}, {"modules_to_save": ["final_layer_norm"], "bias": "all"}], indirect=True
    )
    def test_an_adapter_loads_as_the_merged_model(self, tmp_path, parts, tuned):
        merged = (tuned.merge_and_unload(), *parts[1:])
        assert_loads_as(f"hf:{tmp_path}/adapter", merged)
        assert (build.transformers_embeddings(*merged) - build.transformers_embeddings(*parts)).abs().max() > 0.1

    @pytest.mark.parametrize(("targets", "message"), [(["q_proj"], "not used"), (["q_proj", "fc1", "fc2"], "missing")])
    def test_an_adapter_that_does_not_fit(self, tmp_path, tuned, targets, message):
        edit_json(tmp_path / "adapter" / "adapter_config.json", target_modules=targets)
        assert_refused(f"hf:{tmp_path}/adapter", message)

    def test_the_bases_pinned_revision_is_loaded(self, tmp_path, parts, tuned, monkeypatch):
        repository = tmp_path / "hub" / "models--team--base"
        (repository / "refs").mkdir(parents=True)
        for name, commit in {"v1": "1" * 40, "main": "2" * 40}.items():
            (repository / "refs" / name).write_text(commit)
            saved([parts[0], *parts[1:]], repository / "snapshots" / commit)
            build.randomised(parts[0], seed=1)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("pytest_vlprobust.models.loaders.hub._answers", lambda _: False)
        config = tmp_path / "adapter" / "adapter_config.json"
        edit_json(config, base_model_name_or_path="team/base", revision="v1")
        assert_loads_as(f"hf:{tmp_path}/adapter", (tuned.merge_and_unload(), *parts[1:]))
        edit_json(config, revision="v0")
        assert_refused(f"hf:{tmp_path}/adapter", "team/base at revision v0")

    def test_a_base_model_that_has_moved(self, tmp_path, tuned):
        (tmp_path / "base").rename(tmp_path / "moved")
        assert_refused(f"hf:{tmp_path}/adapter", "base model in .*adapter_config.json.*no folder")

    def test_an_adapter_beside_whole_weights(self, tmp_path, parts, tuned):
        assert_refused(saved(parts, tmp_path / "adapter"), "both a whole model and a PEFT adapter")
