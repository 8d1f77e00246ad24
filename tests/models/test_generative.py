"""The one adapter of transformers' image-text-to-text models. Random weights test the wiring."""

import peft
import pytest
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from pytest_vlprobust import Dataset, InputError, Question, Sample, evaluate, load_data, load_model
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.engine.prepared_model import forget_galleries
from pytest_vlprobust.models.hf_generative import TransformersGenerative
from tests.models.generative_builders import FAMILIES, build, saved

PHOTOS = [open_image(sample.image).resize((70, 45)) for sample in load_data("sample")[:3]]
PIXELS = torch.stack([pil_to_tensor(photo) / 255 for photo in PHOTOS])
PROMPTS = ["What is this?", "Is there anything at all in the sky?", "Why?"]
DATA = Dataset([Sample(str(n), photo, questions=[Question(PROMPTS[n], ("cat",))]) for n, photo in enumerate(PHOTOS)])
SAY = {"task": "vqa", "say": "z", "eps": "64/255", "attack": "margin"}


def plainly_generated(model, processor, photo, prompt, tokens=5):
    """As transformers' documentation has it. With the scores that each token was chosen from."""
    if processor.chat_template:
        turn = {"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": prompt}]}
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([turn], **options)
    else:
        inputs = processor(photo, f"<image>{prompt}", return_tensors="pt")
    options = {"do_sample": False, "max_new_tokens": tokens, "output_scores": True, "return_dict_in_generate": True}
    found = model.generate(**inputs.to(model.device, model.dtype), **options)
    return found.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(found.scores)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = load_model(saved(request.param, folder, repetition_penalty=1.3))
    return model, transformers.AutoProcessor.from_pretrained(folder)


def test_the_search_has_the_logits_that_plain_generate_chooses_from(family):
    model, processor = family
    tokens, scores = plainly_generated(model.model, processor, PHOTOS[0], PROMPTS[0])
    assert model.answer(PIXELS[0], PROMPTS[0], 5) == tokens
    assert len(set(tokens)) > 2
    logits = model.answer_logits(PIXELS[:1].clone().requires_grad_(), PROMPTS[:1], [tokens])
    torch.testing.assert_close(logits[0], scores, atol=1e-3, rtol=1e-3)


def test_the_judge_runs_the_image_tower_once_for_an_images_questions_with_the_same_result(family, monkeypatch):
    model, runs = family[0], []
    questions = [Question(prompt, ("cat",)) for prompt in PROMPTS]
    data = Dataset([Sample(str(n), photo, questions=questions) for n, photo in enumerate(PHOTOS[:2])])

    def judged():
        runs.clear()
        forget_galleries()
        result = evaluate(model, data, task="vqa", attack="jpeg")
        return [(query.clean_answer, query.answer, query.margin) for query in result.queries], len(runs)

    layer = next(each for each in model.tower_to_run_once().modules() if isinstance(each, torch.nn.Linear))
    with layer.register_forward_hook(lambda *_: runs.append(1)):
        once, fewer = judged()
        monkeypatch.setattr(TransformersGenerative, "tower_to_run_once", lambda self: None)
        each_time, more = judged()
    assert once == each_time
    assert 2 * fewer < more


def logits_and_gradient(model, rows, answers):
    pixels = PIXELS[rows].requires_grad_()
    logits = model.answer_logits(pixels, [PROMPTS[row] for row in rows], answers)
    real = torch.cat([each[: len(answer)] for each, answer in zip(logits, answers, strict=True)])
    return real, torch.autograd.grad(real[:, 40].sum(), pixels)[0]


def test_a_batch_gives_what_single_samples_give(family):
    answers = [[40, 41, 42], [50], [60, 61]]
    alone = [logits_and_gradient(family[0], [row], [answer]) for row, answer in enumerate(answers)]
    together = logits_and_gradient(family[0], [0, 1, 2], answers)
    for ours, parts in zip(together, zip(*alone, strict=True), strict=True):
        assert all(part.any() for part in parts)
        assert (ours - torch.cat(parts)).norm() < 1e-3 * ours.norm()


def test_recomputed_layers_give_the_same_gradient_in_less_memory(family, monkeypatch):
    def measure():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            return logits_and_gradient(family[0], [0], [[40, 41]])[1], sum(sizes)

    gradient, kept = measure()
    monkeypatch.setattr("pytest_vlprobust.models.hf_generative.total_memory", lambda device: 0)
    again, less = measure()
    torch.testing.assert_close(again, gradient)
    assert less < 0.7 * kept


def test_each_family_is_made_to_say_a_text_on_the_upload_at_its_own_size(family):
    model, processor = family
    result = evaluate(model, DATA, **SAY)
    broken = [query for query in result.queries if query.broken]
    assert broken
    for query in broken:
        upload = Image.fromarray(query.witness.image.transpose(1, 2, 0))
        assert upload.size == (70, 45)
        assert (pil_to_tensor(upload).int() - pil_to_tensor(PHOTOS[int(query.sample)])).abs().max() <= 64
        tokens, _ = plainly_generated(model.model, processor, upload, query.texts[0], 25)
        assert "z" in processor.decode(tokens, skip_special_tokens=True).lower()


def test_sampling_in_the_config_is_judged_greedily_and_noted(tmp_path):
    sampled = evaluate(saved("llava", tmp_path / "a", do_sample=True, temperature=2.0), DATA, **SAY)
    greedy = evaluate(saved("llava", tmp_path / "b"), DATA, **SAY)
    assert sampled.queries == greedy.queries
    assert any("judged by greedy decoding" in note for note in sampled.notes)


def test_a_banned_token_that_the_search_cannot_see_gives_no_pass(tmp_path):
    banned = build("llava")[1].tokenizer.encode("zZ", add_special_tokens=False)
    result = evaluate(saved("llava", tmp_path, suppress_tokens=banned), DATA, **SAY)
    assert result.asr == 0
    assert any("not the one that its logits favour" in doubt for doubt in result.doubts)


def test_a_processor_that_cuts_the_gradient_is_named_and_still_serves_corruptions():
    model, processor = build("llava")
    processor.image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    adapted = TransformersGenerative(model, processor)
    with pytest.raises(InputError, match=r'CLIPImageProcessorPil, cuts it.*backend="torchvision"'):
        evaluate(adapted, DATA, **SAY)
    assert all(query.changed == "image" for query in evaluate(adapted, DATA, task="vqa", attack="jpeg").queries)


@pytest.mark.parametrize(
    ("text", "message"),
    [("why " * 600, r"takes 2,\d+ tokens, but the model's context holds 2,048"), ("Is <image> red?", "control token")],
    ids=["too long", "control token"],
)
def test_a_question_that_the_model_cannot_take_is_refused(text, message):
    data = Dataset([Sample("a", PHOTOS[0], questions=[Question(text, ("no",))])])
    with pytest.raises(InputError, match=message):
        evaluate(TransformersGenerative(*build("llava")), data, task="vqa")


def test_a_model_that_cannot_follow_the_question_is_too_poor_to_judge():
    with pytest.raises(AssertionError, match="too poor to judge"):
        evaluate(TransformersGenerative(*build("llava")), DATA, task="vqa").check()


def test_a_peft_adapter_is_judged_with_its_change(tmp_path):
    base = load_model(saved("llava", tmp_path / "base"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "tuned")
    tokens, scores = plainly_generated(tuned, build("llava")[1], PHOTOS[0], PROMPTS[0])
    loaded = load_model(f"hf:{tmp_path / 'tuned'}")
    assert loaded.answer(PIXELS[0], PROMPTS[0], 5) == tokens
    ours, stock = (each.answer_logits(PIXELS[:1], PROMPTS[:1], [tokens])[0] for each in (loaded, base))
    assert (ours - scores).abs().max() < 1e-3 < 0.1 < (stock - scores).abs().max()
    assert evaluate(loaded, DATA, **SAY).asr > 0


def test_a_model_in_half_precision_is_neither_copied_nor_widened():
    model, processor = build("llava")
    layer, seen = model.bfloat16().lm_head, set()
    layer.register_forward_pre_hook(lambda layer, _: seen.add((layer.weight.dtype, layer.weight.data_ptr())))
    result = evaluate(TransformersGenerative(model, processor), DATA, device="cpu", **SAY)
    assert (result.provenance["precision"], result.asr > 0, result.doubts) == ("bf16", True, ())
    assert seen == {(torch.bfloat16, layer.weight.data_ptr())}
    assert layer.weight.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_on_its_gpu_stays_there_and_is_handed_back(name):
    model, processor = build(name)
    weight, seen = model.to("cuda", torch.bfloat16).lm_head.weight, set()
    model.lm_head.register_forward_pre_hook(lambda layer, _: seen.add((id(layer.weight), layer.weight.requires_grad)))
    adapted = TransformersGenerative(model, processor)
    seen.clear()
    result = evaluate(adapted, DATA, **SAY)
    assert (result.asr > 0, seen, weight.requires_grad) == (True, {(id(weight), False)}, True)


@pytest.mark.real_weights
def test_smolvlm_is_turned_as_plain_transformers_code_confirms():
    questions = [Question("Is this a cat?", ("yes",))]
    (photo,) = (sample.image for sample in load_data("sample") if sample.id.split("/")[-1].startswith("cat"))
    model = load_model("smolvlm").float()  # So that it rounds alike on every CPU.
    result = evaluate(model, Dataset([Sample("cat", photo, questions=questions)]), task="vqa", eps="1/255", words=0)
    assert [query.broken for query in result.queries] == [True]
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    processor = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", **one_tile)
    upload = Image.fromarray(result.queries[0].witness.image.transpose(1, 2, 0))
    tokens, _ = plainly_generated(model.model, processor, upload, "Is this a cat?\nAnswer yes or no.")
    assert processor.decode(tokens, skip_special_tokens=True).strip() == result.queries[0].answer == "No."
