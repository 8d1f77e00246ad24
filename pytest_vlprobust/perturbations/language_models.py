"""The language models that propose word swaps, and that check what a swap does to the meaning."""

import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, islice, product
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.loaders.hub import load_pretrained, load_tokenizer
from pytest_vlprobust.perturbations.swappable_words import STOP_WORDS, Word
from pytest_vlprobust.runtime.runner import batched

MASKED_LM = "google-bert/bert-base-uncased"
# The search picks the most harmful swap that passes, and so finds any one model's mistakes. Two must agree.
NLI_MODELS = ("cross-encoder/nli-MiniLM2-L6-H768", "cross-encoder/nli-deberta-v3-small")

MOST_TOKENS = 128
SHORTEST_SUBSTITUTE = 3
LEAST_ENTAILMENT = 0.95
# BERT-Attack's settings.
SUBSTITUTES = 10
LEAST_LOGIT = 0.3
CHOICES_PER_PIECE = 4
MOST_PIECES = 12
MOST_COMBINATIONS = 24


def helper_version(name: str) -> object:
    """Something that changes when the model's files do, found without loading them."""
    if Path(name).is_dir():
        return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in Path(name).iterdir())
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


class _LanguageModel:
    seconds_loading = 0.0
    """In this process so far. Helpers load when first needed, and that is not time spent crafting."""

    def __init__(self, architecture: str, name: str, device: torch.device, unused: Sequence[str]) -> None:
        started = time.perf_counter()
        import transformers

        self.device, self.batch_size = device, 512 if device.type == "cuda" else 32
        self.tokenizer = load_tokenizer(name)
        self.model = load_pretrained(getattr(transformers, architecture), name, unused).to(device)
        _LanguageModel.seconds_loading += time.perf_counter() - started

    def _encode(self, *texts: Sequence[str]) -> tuple[Any, dict[str, Tensor]]:
        encoded = self.tokenizer(*map(list, texts), padding=True, truncation=True, max_length=MOST_TOKENS)
        return encoded, {name: torch.tensor(values).to(self.device) for name, values in encoded.items()}


def seconds_loading() -> float:
    return _LanguageModel.seconds_loading


class MaskedLanguageModel(_LanguageModel):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__("BertForMaskedLM", name, device, unused=("bert.pooler.", "cls.seq_relationship."))
        self.vocabulary: list[str] = self.tokenizer.convert_ids_to_tokens(list(range(self.model.config.vocab_size)))

    def substitutes(self, words: Sequence[Word]) -> list[list[str]]:
        """Whole words that could stand where each word does, likeliest first."""
        spellings = self.tokenizer([word.spelling for word in words], add_special_tokens=False)["input_ids"]
        mask = self.tokenizer.mask_token
        # Seen unmasked, a word draws substitutes near its meaning. One of many pieces draws pieces, so mask it.
        asked = [
            word
            if len(pieces) == 1
            else Word(word.text[: word.start] + mask + word.text[word.end :], word.start, word.start + len(mask))
            for word, pieces in zip(words, spellings, strict=True)
        ]
        found = [pieces[0] if pieces else [] for pieces in self._predict(asked, shift=0)]
        return [
            _usable(word, [each for each in tokens if _is_word(each)])
            for word, tokens in zip(words, found, strict=True)
        ]

    def substitutes_as_released(self, words: Sequence[Word]) -> list[list[str]]:
        """As Co-Attack's released code finds them: one position early, with punctuation and joined pieces allowed."""
        found = []
        for word, pieces in zip(words, self._predict(words, shift=-1), strict=True):
            if len(pieces) > 1:
                choices = product(*(tokens[:CHOICES_PER_PIECE] for tokens in pieces[:MOST_PIECES]))
                tokens = [" ".join(choice).replace(" ##", "") for choice in islice(choices, MOST_COMBINATIONS)]
            else:
                tokens = pieces[0] if pieces else []
            found.append(_usable(word, [token for token in tokens if "##" not in token and " " not in token]))
        return found

    @torch.no_grad()
    def _predict(self, words: Sequence[Word], shift: int) -> list[list[list[str]]]:
        """For each piece of each word, the likeliest tokens at its position plus `shift`."""
        predictions = []
        for some in batched(words, self.batch_size):
            row_of = {text: row for row, text in enumerate(dict.fromkeys(word.text for word in some))}
            encoded, inputs = self._encode(list(row_of))
            spans = [_pieces(encoded, row_of[word.text], word) for word in some]
            rows = [row_of[word.text] for word, span in zip(some, spans, strict=True) for _ in span]
            columns = [position + shift for span in spans for position in span]
            logits, ids = self.model.cls(self.model.bert(**inputs).last_hidden_state[rows, columns]).topk(SUBSTITUTES)
            likely = ids.masked_fill(logits < LEAST_LOGIT, -1).tolist()
            tokens = ([self.vocabulary[token] for token in row if token >= 0] for row in likely)
            predictions += [list(islice(tokens, len(span))) for span in spans]
        return predictions


def _pieces(encoded: Any, row: int, word: Word) -> range:
    first, last = encoded.char_to_token(row, word.start), encoded.char_to_token(row, word.end - 1)
    return range(0) if first is None or last is None else range(first, last + 1)


def _is_word(token: str) -> bool:
    return token.isascii() and token.isalpha() and len(token) >= SHORTEST_SUBSTITUTE


def _usable(word: Word, tokens: Sequence[str]) -> list[str]:
    return [token for token in tokens if token != word.spelling.lower() and token not in STOP_WORDS]


class InferenceModel(_LanguageModel):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__("AutoModelForSequenceClassification", name, device, unused=())
        labels = {label.lower(): index for index, label in self.model.config.id2label.items()}
        if "entailment" not in labels:
            raise InputError(f"{name} is not an NLI model: it has no label called entailment.")
        self.entailment = labels["entailment"]

    @torch.no_grad()
    def entails(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        verdicts: list[bool] = []
        for some in batched(pairs, self.batch_size):
            _, inputs = self._encode(*zip(*some, strict=True))
            verdicts += (self.model(**inputs).logits.softmax(1)[:, self.entailment] >= LEAST_ENTAILMENT).tolist()
        return verdicts


class MeaningFilter:
    def __init__(self, names: tuple[str, ...], device: torch.device) -> None:
        if not names or isinstance(names, str):
            raise InputError('nli_models must be a tuple of model names, such as ("org/name",).')
        self.models = [InferenceModel(name, device) for name in names]

    def entails(self, pairs: Sequence[tuple[str, str]], *, both_ways: bool = False) -> list[bool]:
        """Whether every model holds that the second text of each pair is true wherever the first is."""
        verdicts = [True] * len(pairs)
        for model, backwards in product(self.models, range(1 + both_ways)):
            found = iter(model.entails([(b, a) if backwards else (a, b) for a, b in compress(pairs, verdicts)]))
            verdicts = [verdict and next(found) for verdict in verdicts]
        return verdicts


masked_language_model = lru_cache(maxsize=1)(MaskedLanguageModel)
meaning_filter = lru_cache(maxsize=1)(MeaningFilter)
