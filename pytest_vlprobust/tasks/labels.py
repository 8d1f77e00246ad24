"""Tasks that choose one label: zero-shot classification and visual entailment."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.data.samples import ENTAILMENT_LABELS
from pytest_vlprobust.models.runner import Runner, Seen
from pytest_vlprobust.tasks.base import Case, Contest, QueryId, Scorer, Task, commonest_share


class LabelTask(Task):
    labels: tuple[str, ...]

    def _is_right(self, runner: Runner, cases: Sequence[Case]) -> Tensor:
        right = [self.labels.index(self.expected(query)) for case in cases for query in self.queries(case)]
        return runner.tensor(right)[:, None] == runner.tensor(range(len(self.labels)))

    def describe(self, query: QueryId, answer: int) -> str:
        return self.labels[answer]

    def commonest_answer(self, samples: int) -> dict[str, float]:
        labelled = [at for at, sample in enumerate(self.data) if sample.has_queries(self.name)]
        queries = (query for at in labelled for query in self.queries(self.whole(at)))
        return {"accuracy": commonest_share(map(self.expected, queries))}


class Classification(LabelTask):
    name = "classification"
    temperature = 100.0

    @cached_property
    def labels(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.data.classes

    @cached_property
    def class_embeddings(self) -> Tensor:
        prompts = tuple(template.replace("{}", name) for name in self.labels for template in self.data.templates)
        by_class = self.gallery.text_embeddings(prompts).unflatten(0, (len(self.labels), -1))
        return functional.normalize(by_class.mean(1), dim=1)

    def encode_gallery(self, samples: Sequence[int]) -> None:
        self.class_embeddings  # noqa: B018
        super().encode_gallery(samples)

    def cases(self, sample: int) -> list[Case]:
        return [self.whole(sample)]

    def queries(self, case: Case) -> list[QueryId]:
        return [QueryId(case.sample, "accuracy", None)]

    def expected(self, query: QueryId) -> str:
        return str(self.data[query.sample].label)

    def answer_embeddings(self, query: QueryId) -> tuple[Tensor, Tensor] | None:
        return self.class_embeddings[self.labels.index(self.expected(query)), None], self.class_embeddings

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        is_right, classes = self._is_right(runner, cases), self.class_embeddings
        return lambda seen: Contest.among(seen.embedding @ classes.T, is_right, self.depth)


class Entailment(LabelTask):
    name = "entailment"
    temperature = 1.0
    labels = ENTAILMENT_LABELS

    def expected(self, query: QueryId) -> str:
        return self.data[query.sample].hypotheses[query.slot or 0].label

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        is_right, texts = self._is_right(runner, cases), runner.pair([case.texts for case in cases])

        def logits(tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
            return runner.model.entailment_logits(runner.pooled(tokens, states, mask))  # type: ignore[no-any-return]

        def score(seen: Seen) -> Contest:
            return Contest.among(runner.over_pairs(logits, seen.tokens, texts), is_right, self.depth)

        return score
