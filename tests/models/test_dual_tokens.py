"""Tokenising word by word gives exactly the library's ids."""

import json
import string
from functools import partial
from pathlib import Path

import open_clip
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_vlprobust.models.loaders.hub import load_tokenizer
from pytest_vlprobust.models.loaders.open_clip_checkpoints import _snapshot
from pytest_vlprobust.models.tokenising_by_word import WordMemo, keeps_words_apart, memoised
from tests.models import dual_builders as build

FLICKR = Path(__file__).parents[3] / "shared" / "data" / "flickr" / "retrieval.json"
AWKWARD = [
    ".",
    "!",
    "'s",
    "'",
    "a",
    "A",
    "dog",
    "_",
    "1000",
    "zzz",
    "</s>",
    "<|endoftext|>",
    "&amp;",
    "é",
    "Ã",
    "▁",
    "\n",
    "",
]
words = (
    st.sampled_from(AWKWARD)
    | st.text(string.printable, max_size=8)
    | st.text("abno'.-1", max_size=30)
    | st.text(max_size=3)
)
captions = st.lists(words, max_size=12).map(" ".join)


def padded(tokenizer, length, texts):
    return tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")["input_ids"]


def of_transformers(tokenizer, length):
    assert keeps_words_apart(tokenizer)
    return partial(padded, tokenizer, length)


def released_open_clip_siglip():
    tokenizer = open_clip.get_tokenizer(f"local-dir:{_snapshot('timm/ViT-B-16-SigLIP')}")
    assert keeps_words_apart(tokenizer.tokenizer)
    return tokenizer


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(build.simple_tokenizer, id="open_clip"),
        pytest.param(lambda: of_transformers(build.clip_tokenizer(), 24), id="hf-clip"),
        pytest.param(lambda: of_transformers(build.siglip_tokenizer(), 24), id="hf-siglip"),
        pytest.param(
            lambda: of_transformers(load_tokenizer("google/siglip-base-patch16-224"), 64),
            id="released-hf-siglip",
            marks=pytest.mark.real_weights,
        ),
        pytest.param(released_open_clip_siglip, id="released-open_clip-siglip", marks=pytest.mark.real_weights),
    ],
)
def memo(request):
    memo = memoised(request.param())
    assert isinstance(memo, WordMemo)
    return memo


@pytest.mark.filterwarnings("ignore:This sequence already has")
@settings(derandomize=True, deadline=None, max_examples=100)
@given(texts=st.lists(captions, min_size=1, max_size=6))
@example(texts=[f"{first} {second}" for first in AWKWARD for second in AWKWARD])
@example(texts=[" ".join(["dog"] * count) for count in range(80)])
def test_any_text_gets_the_librarys_ids(memo, texts):
    assert torch.equal(memo(texts), memo.library(texts))


@pytest.mark.skipif(not FLICKR.exists(), reason="needs the Flickr captions in ../shared")
def test_real_captions_get_the_librarys_ids(memo):
    texts = [caption for row in json.loads(FLICKR.read_text()) for caption in row["caption"]]
    assert torch.equal(memo(texts), memo.library(texts))


def test_the_library_is_asked_only_about_new_words():
    asked = []
    memo = WordMemo(lambda texts: asked.extend(texts) or build.simple_tokenizer()(texts))
    memo(["a dog runs", "the cat sits"])
    asked.clear()
    memo(["a cat runs", "the dog sleeps", "a dog sleeps"])
    assert asked == ["a sleeps a"]


def test_a_tokenizer_that_reads_the_first_word_differently_is_left_alone():
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "Ġ", *string.ascii_letters])
    }
    library = partial(padded, transformers.RobertaTokenizer(vocab=vocabulary, merges=[]), 24)
    assert memoised(library) is library


def test_a_token_of_two_words_rules_the_memo_out():
    tokenizer = build.siglip_tokenizer()
    tokenizer.add_tokens(["new york"])
    assert not keeps_words_apart(tokenizer)
