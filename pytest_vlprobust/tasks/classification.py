"""Classification: by the class whose prompts are nearest to the image, or by the model's own `classify`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import log2
from typing import Any

from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.capabilities import Classifies, Embeds, can
from pytest_vlprobust.data.label_checks import first_few
from pytest_vlprobust.data.samples import Dataset, Sample
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.hidden_maxima import hidden_maxima
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.choice import ChoiceTask
from pytest_vlprobust.tasks.contest import Case, QueryId, Rule
from pytest_vlprobust.tasks.gallery import Gallery

IMAGES_FOR_THE_SCALE = 8
# In logits, as a zero-shot model has.
USUAL_LEAD = 5.0


class Classification(ChoiceTask):
    name = head = "classification"
    has_classes = True

    @classmethod
    def for_model(cls, model: object) -> type[Task]:
        means_to_classify = can(model, Classifies) or (hasattr(model, "classify") and not can(model, Embeds))
        return OwnClasses if means_to_classify else cls

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        return {"label": sample.label}

    @classmethod
    def fingerprinted(cls, sample: Sample) -> object:
        return sample.label

    @classmethod
    def shared_labels(cls, data: Dataset) -> dict[str, Any]:
        return {"classes": data.classes, "templates": data.templates}

    @cached_property
    def answers(self) -> Sequence[str]:
        return self.data.classes

    @cached_property
    def class_embeddings(self) -> Tensor:
        prompts = tuple(template.replace("{}", name) for name in self.answers for template in self.data.templates)
        by_class = self.gallery.text_embeddings(prompts).unflatten(0, (len(self.answers), -1))
        return functional.normalize(by_class.mean(1), dim=1)

    def encode_gallery(self, samples: Sequence[int]) -> None:
        self.class_embeddings  # noqa: B018
        super().encode_gallery(samples)

    def expected(self, query: QueryId) -> str:
        return str(self.data[query.sample].label)

    def answer_embeddings(self, query: QueryId) -> tuple[Tensor, Tensor] | None:
        return self.class_embeddings[self.answers.index(self.expected(query)), None], self.class_embeddings

    def scores(self, runner: Runner, cases: Sequence[Case]) -> Callable[[Seen], Tensor]:
        classes = self.class_embeddings
        return lambda seen: seen.embedding @ classes.T


class OwnClasses(Classification):
    """For a model that has its own classes and scores, such as a linear head or a threshold."""

    needs = (Classifies,)

    @classmethod
    def check_data(cls, model: Any, data: Dataset) -> None:
        names = list(map(str, model.classes))
        if len(set(names)) < 2 or isinstance(model.classes, str):
            raise InputError(
                f"a classifier's classes must be two or more different names, and are {first_few(names)}. "
                "For a yes-or-no decision, give the threshold as the score of a second class."
            )
        for label in sorted({sample.label for sample in data if sample.label is not None} - {*names}):
            raise InputError(f"the data has the label {label!r}, and the model's classes are {first_few(names, 20)}.")

    @classmethod
    def shared_labels(cls, data: Dataset) -> dict[str, Any]:
        return {"classes": data.classes}

    def __init__(self, data: Dataset, gallery: Gallery, k: int, kinds: Sequence[str]) -> None:
        super().__init__(data, gallery, k, kinds)
        # Scores may be logits, cosines or anything else, and the searches need to know their scale.
        leading = gallery.seen(range(min(IMAGES_FOR_THE_SCALE, len(data)))).embedding.topk(2).values
        lead = float((leading[:, 0] - leading[:, 1]).mean()) or USUAL_LEAD
        self.rule = Rule(k, 2.0 ** round(log2(USUAL_LEAD / lead)))

    @cached_property
    def answers(self) -> Sequence[str]:
        return sorted(map(str, self.judge.model.classes))

    def encode_gallery(self, samples: Sequence[int]) -> None:
        self.gallery.complete(samples)

    def answer_embeddings(self, query: QueryId) -> None:
        return None

    def scores(self, runner: Runner, cases: Sequence[Case]) -> Callable[[Seen], Tensor]:
        return lambda seen: seen.embedding

    def doubt_about_gradient(self, held: Sequence[int]) -> str | None:
        image, labels = self.gallery.pixels(held[:1]), {str(self.data[sample].label) for sample in held}
        for pulls in hidden_maxima(lambda pixels: self.judge.see(pixels).embedding[0], image):
            by_column = list(zip(self.answers, pulls, strict=True))
            if any(
                pull > own for label, own in by_column if label in labels for name, pull in by_column if name != label
            ):
                return (
                    "classify takes a maximum over several scores, such as one for each prompt, so the search sees "
                    "only the highest. Return each as a column of its own, and repeat its class's name in classes"
                )
        return None
