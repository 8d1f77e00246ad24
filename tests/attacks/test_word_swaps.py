"""Word swaps, with the real BERT and the real NLI model."""

import zlib

import pytest
import torch

from pytest_vlprobust import InconclusiveError, evaluate
from pytest_vlprobust.perturbations import language_models
from pytest_vlprobust.perturbations.swappable_words import STOP_WORDS, content_words, words_changed
from tests import toys

pytestmark = pytest.mark.real_weights
CPU = torch.device("cpu")
CAPTIONS = ["A Brown dog runs, barking, across the  wet grass.", "Two boys (both young) play soccer in a park!"]


class Wordy(toys.Linear):
    """Every word moves the embedding, and a caption's last number names its photo."""

    def encode_text(self, texts):
        def drift(word):
            return torch.randn(24, generator=torch.Generator().manual_seed(zlib.crc32(word.encode(errors="replace"))))

        drifts = torch.stack([sum(map(drift, text.split()), torch.zeros(24)) for text in texts])
        return super().encode_text(texts) + 0.3 * drifts.to(self.meanings)


def attack(captions, **arguments):
    data = [(toys.photo(n), [f"{caption} {n}"]) for n, caption in enumerate(captions)]
    return evaluate(Wordy(), data, **{"attack": "bert-attack"} | arguments)


def swaps(result):
    return [(query.clean_texts[0], query.texts[0]) for query in result.queries if query.kind == "IR"]


@pytest.mark.parametrize("words", [1, 2])
def test_whole_words_are_replaced_and_the_rest_is_untouched(words):
    for before, after in swaps(attack(CAPTIONS, words=words)):
        assert words_changed(before, after) == words
        assert [char for char in before if not char.isalpha()] == [char for char in after if not char.isalpha()]
        for old, new in zip(before.split(), after.split(), strict=True):
            assert old == new or (old[0].isupper() == new[0].isupper() and new.lower() not in STOP_WORDS)


def test_substitutes_come_from_the_words_own_position():
    bert = language_models.masked_language_model(language_models.MASKED_LM, CPU)
    _, dog, *_ = content_words("a brown dog runs across the wet grass.")
    assert {"cat", "puppy", "dogs"} & set(bert.substitutes([dog])[0])
    assert {"black", "white", "red"} & set(bert.substitutes_as_released([dog])[0])


@pytest.mark.parametrize("protocol", [None, "paper"])
def test_odd_captions_neither_crash_nor_hang_and_are_counted(protocol):
    long_word = "a pneumonoultramicroscopicsilicovolcanoconiosisqzxqzx cloud"
    odd = [
        "x",
        "of the and",
        "\u72ac\u304c\u8d70\u308b",
        "very long road " * 200,
        long_word,
        "[MASK] [SEP] dog \U0001f415",
    ]
    result = attack(odd, protocol=protocol)
    unchanged = [before.rpartition(" ")[0] for before, after in swaps(result) if before == after]
    assert set(odd[:3]) <= set(unchanged) < set(odd)
    assert result.notes == (f"the text attack could not change {len(unchanged)} of 6 texts",)


def test_a_text_attack_that_changed_nothing_is_no_verdict():
    with pytest.raises(InconclusiveError, match="could not change any text"):
        attack(["of the", "in it", "x"]).check()


def test_the_filter_keeps_what_stays_true():
    nli = language_models.meaning_filter(language_models.NLI_MODELS, CPU)
    pairs = [("A boy rides a bike.", f"A {word} rides a bike.") for word in ("girl", "child", "horse")]
    assert nli.entails(pairs) == [False, True, False]
    assert nli.entails([("A dog sleeps.", "An animal sleeps.")], both_ways=True) == [False]


def test_auto_swaps_only_what_the_filter_allows():
    result = attack(CAPTIONS, attack="auto", eps=0, direction="IR")
    changed = [pair for pair in swaps(result) if pair[0] != pair[1]]
    assert changed
    assert all(language_models.meaning_filter(language_models.NLI_MODELS, CPU).entails(changed))


def test_auto_loads_no_language_model_when_the_image_is_enough():
    assert attack(CAPTIONS, attack="auto", eps="40/255", masked_lm="absent", nli_models=("absent",)).asr == 1
