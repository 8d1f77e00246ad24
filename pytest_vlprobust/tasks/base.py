"""What every task has in common: its labels, its queries, and what it needs of a model."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional
from xxhash import xxh3_64_intdigest

from pytest_vlprobust.capabilities import Embeds, Fuses, Generates, can, is_joint, why_not
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.data.samples import Sample
from pytest_vlprobust.errors import InputError, UnsupportedTaskError
from pytest_vlprobust.runtime.fingerprints import is_written_by_user, name_of
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.contest import NOBODY, Case, Contest, Outcome, QueryId, Rule
from pytest_vlprobust.tasks.gallery import Gallery, LoadImage

RECALL_DEPTHS = (1, 5, 10)
ACCURACY_KIND = "accuracy"
FEW_TEXTS = 8
_USUAL_LABELS = ("captions", "label", "hypotheses", "phrases", "proposals", "group")
_ADAPTERS = {
    "transformers": "pytest_vlprobust.models.hf_dual.TransformersDual(model, tokenizer, image_processor)",
    "open_clip": "pytest_vlprobust.models.open_clip_dual.OpenClipDual(model, tokenizer)",
}
_GENERATIVE_ADAPTER = "pytest_vlprobust.models.hf_generative.TransformersGenerative(model, processor)"

Scorer = Callable[[Seen], Contest]


def commonest_share(answers: Iterable[object]) -> float:
    counts = Counter(answers)
    return max(counts.values()) / counts.total() if len(counts) > 1 else 0.0


class Task(ABC):
    """The class says what a task asks of a model and of data. An instance scores one model on one data set."""

    name: ClassVar[str]
    temperature: ClassVar[float] = 100.0
    """Turns a difference of scores into something like a logit. This one suits cosines."""
    needs: ClassVar[tuple[type, ...]] = (Embeds,)
    """The capabilities that a model must have."""
    head: ClassVar[str] = "retrieval"
    """What a model that lists its `tasks` must list."""
    checkpoint: ClassVar[str] = "retrieval"
    """The task whose weights serve, for a name such as `albef` that has several."""
    query_kinds: ClassVar[tuple[str, ...]] = (ACCURACY_KIND,)
    """Each has a metric. Where an image is a query, that is the first."""
    kinds_answered_by_images: ClassVar[tuple[str, ...]] = ()
    kinds_with_fixed_rivals: ClassVar[tuple[str, ...]] = ()
    """Those in which the wrong answers' scores do not depend on the attacked image."""
    has_classes: ClassVar[bool] = False
    """Whether the right answer is the sample's label. Then `labels` applies."""
    ranks: ClassVar[bool] = False
    """Whether the wrong answers are the other samples. Then `k` and `direction` apply."""
    has_attacked_gallery: ClassVar[bool] = False
    text_noun: ClassVar[str | None] = None
    """What reports call the texts that an attack may change. None if there are none."""
    swaps_both_ways: ClassVar[bool] = True
    """Whether a swapped text must say all that the original did. One that says less may have another right answer."""
    has_boxes: ClassVar[bool] = False
    slow_to_judge: ClassVar[bool] = False
    """Whether clean outcomes are worth sharing between evaluations."""
    judges_noise: ClassVar[float] = 0.0
    """How far past the tie a witness must go, to hold in another precision or on another machine."""
    first_step: ClassVar[float] = 1.0
    """As a share of the budget. One lead falls fastest to a step across all of it."""
    say: str = ""
    """On an instance, the marker's argument."""

    @classmethod
    def check_model(cls, model: Any) -> None:
        size, name, form = getattr(model, "image_size", None), name_of(model), cls.for_model(model)
        if size is None and (adapter := _ADAPTERS.get(type(model).__module__.partition(".")[0])):
            adapter = _GENERATIVE_ADAPTER if form.generates() else adapter
            raise InputError(
                f"{name} needs its tokenizer and preprocessing. Load it by a spec, or wrap it in {adapter}."
            )
        if size is None and not form.generates() and not can(model, Generates):
            raise InputError(f"{name} has no image_size: give it an int, or a height and a width.")
        if reason := why_not(model, form.needs, cls.head, names_members=is_written_by_user(model)):
            raise UnsupportedTaskError(f"{name} cannot do {cls.name}: {reason}.")

    @classmethod
    def check_data(cls, model: Any, data: Dataset) -> None:
        """Refuse labels that the model could never give."""
        return

    @classmethod
    def for_model(cls, model: object) -> type[Task]:
        """The form of this task that suits the model."""
        return cls

    @classmethod
    def fuses(cls, model: object) -> bool:
        """Whether scores come from the model's fusion encoder."""
        return Fuses in cls.for_model(model).needs

    @classmethod
    def fused_scores(cls, model: Any, pooled: Tensor) -> Tensor:
        """The head that reads the fused class tokens."""
        scores: Tensor = model.match_logit(pooled)
        return scores

    @classmethod
    def generates(cls) -> bool:
        """Whether the model writes its answer. Such a model is searched as it is served, on images of any size."""
        return Generates in cls.needs

    @classmethod
    def takes_both_at_once(cls) -> bool:
        return is_joint(cls.needs)

    @classmethod
    def probed(cls, runner: Runner, seen: Seen, text: str) -> Tensor:
        """For a model that takes images and texts in one call: B rows of the outputs that a score rests on."""
        raise NotImplementedError

    @classmethod
    def saying(cls) -> type[Task]:
        """The form of this task in which an attack must make the model say a text."""
        raise InputError(f"say is for vqa, and this test's task is {cls.name}.")

    @classmethod
    def texts(cls, sample: Sample) -> tuple[str, ...]:
        """Those that an attack may change."""
        return ()

    @classmethod
    def has_queries(cls, sample: Sample) -> bool:
        return bool(cls.texts(sample)) if cls.text_noun else sample.label is not None

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        """What it reads of a sample, as the export holds it. A task that reads `questions` must add them."""
        return {name: getattr(sample, name) for name in _USUAL_LABELS}

    @classmethod
    def fingerprinted(cls, sample: Sample) -> object:
        """The same, for the data's fingerprint. Baselines hold that, so its form must never change."""
        return cls.labels(sample)

    @classmethod
    def shared_labels(cls, data: Dataset) -> dict[str, Any]:
        """What it reads of the data set as a whole."""
        return {}

    @classmethod
    def fingerprint(cls, data: Dataset) -> str:
        return data.fingerprint(cls.fingerprinted, tuple(cls.shared_labels(data).values()))

    @classmethod
    def with_queries(cls, data: Dataset) -> list[int]:
        return [position for position, sample in enumerate(data) if cls.has_queries(sample)]

    @classmethod
    def choose(cls, data: Dataset) -> list[int]:
        """The positions of the samples with queries, by a hash of their ids, so that fewer are a subset of more."""
        return sorted(cls.with_queries(data), key=lambda position: xxh3_64_intdigest(data[position].id.encode()))

    @classmethod
    def heat_map(cls, judge: Runner, image: Tensor, texts: Sequence[str]) -> Tensor:
        """For a task with boxes: where in one image the model looks."""
        raise NotImplementedError

    def __init__(self, data: Dataset, gallery: Gallery, k: int, kinds: Sequence[str]) -> None:
        self.data, self.gallery, self.k, self.kinds = data, gallery, k, kinds
        self.judge, self.rule = gallery.judge, Rule(k, self.temperature)
        self.depth = 2 * k + max(RECALL_DEPTHS)

    @property
    def judged_at_once(self) -> int:
        return self.judge.batch.images

    def encode_gallery(self, samples: Sequence[int]) -> None:
        """Encode the clean inputs that judging these samples needs."""
        self.gallery.complete(samples)

    def whole(self, sample: int) -> Case:
        texts = self.texts(self.data[sample])
        return Case(sample, texts, tuple(range(len(texts))))

    def cases(self, sample: int) -> list[Case]:
        """A sample as attacks take it: by default each text gets its own copy of the image."""
        whole = self.whole(sample)
        return [Case(sample, (text,), (slot,)) for slot, text in enumerate(whole.texts)] or [whole]

    def queries(self, case: Case) -> list[QueryId]:
        return [QueryId(case.sample, ACCURACY_KIND, slot) for slot in case.slots or [None]]

    def bearing_on(self, case: Case, queries: Sequence[QueryId]) -> Case:
        """What to score for these queries. A few other texts come at no cost, but each of many must not bring all."""
        return case.part(queries[0].slot) if len(queries) == 1 and len(case.texts) > FEW_TEXTS else case

    @abstractmethod
    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        """Do the work that depends on the texts alone, and return a differentiable function of the images.

        Its rows are the `queries` of each case in turn. With `leads`, the wrong answers that led for each image when
        it was last judged, a task may save work by scoring only those: that is for searching, never for judging.
        """

    @abstractmethod
    def expected(self, query: QueryId) -> str:
        """The right answer, in words."""

    @abstractmethod
    def describe(self, query: QueryId, answer: int) -> str:
        """One of a contest's rivals, in words."""

    @abstractmethod
    def commonest_answer(self, samples: int) -> dict[str, float]:
        """For each kind of query, the accuracy of always giving one answer."""

    def is_valid(self, query: QueryId, said: str) -> bool | None:
        """Whether a wrong text that the model wrote is an answer at all. None where that does not arise."""
        return None

    def decoy(self, sample: int) -> str:
        """A wrong answer in words, where the image is no query. By default, a text about another sample."""
        own, count = self.texts(self.data[sample]), len(self.data)
        others = (text for step in range(1, count) for text in self.texts(self.data[(sample + step) % count]))
        return next((text for text in others if text not in own), "")

    def among_attacked(self, images: Mapping[int, LoadImage], texts: Mapping[int, Sequence[str]]) -> Task:
        """For a task that ranks: the same task, with these samples' attacked inputs as the wrong answers."""
        raise InputError(f'{self.name} has no gallery="attacked".')

    def doubt_about_gradient(self, held: Sequence[int]) -> str | None:
        """A reason of the task's own to think that a search missed something on these samples."""
        return None

    def embed_texts(self, runner: Runner, texts: Sequence[str]) -> Tensor:
        return runner.embed_texts(texts)

    def targets(self, query: QueryId, outcome: Outcome, count: int) -> list[list[int]]:
        """Sets of k wrong answers, each worth an attack of its own."""
        rivals = [rival for rival in outcome.rivals if rival != NOBODY]
        leading, others = rivals[: self.k - 1], rivals[self.k - 1 :]
        if others and (found := self.answer_embeddings(query)):
            # An answer unlike the right one is overtaken faster, so the nearest boundary may not be the runner-up's.
            image, (right, answers) = self.gallery.embedding(query.sample), found
            normals = functional.normalize(right[(right @ image).argmax()] - answers[others], dim=1)
            others = [others[at] for at in (normals @ image).argsort().tolist()]
        return [[*leading, rival] for rival in others[:count]]

    def answer_embeddings(self, query: QueryId) -> tuple[Tensor, Tensor] | None:
        """Of the right answers and of all answers, where a score is the cosine of one with the image."""
        return None

    def margins(self, contest: Contest) -> Tensor:
        """Above 0 where the query is right."""
        return self.rule.margins(contest)

    def text_margins(self, runner: Runner, seen: Seen, cases: Sequence[Case], for_image_query: bool) -> Tensor:
        """For each text of each case, how well it serves the right answer. Lower is nearer to breaking."""
        return self.margins(self.scorer(runner, cases)(seen))

    def outcomes(self, cases: Sequence[Case], seen: Seen) -> list[dict[QueryId, Outcome]]:
        """The judgement of each case."""
        rows = self.rule.outcomes(self.scorer(self.judge, cases)(seen))
        return [{query: next(rows) for query in self.queries(case)} for case in cases]
