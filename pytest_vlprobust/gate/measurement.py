"""What an evaluation found, query by query."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isnan, nan
from statistics import median
from typing import TYPE_CHECKING, Any

from pytest_vlprobust.families import Family
from pytest_vlprobust.gate.intervals import rate_interval

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pytest_vlprobust.spec import Spec


@dataclass(frozen=True, eq=False, slots=True)
class Witness:
    """The inputs on which a query was scored. Queries may share one."""

    texts: tuple[str, ...]
    load: Callable[[], NDArray[Any]] = field(repr=False)

    @property
    def image(self) -> NDArray[Any]:
        """3 x H x W: uint8, or float32 in [0, 1] when the image is not on the 8-bit grid. Read from disk each time."""
        return self.load()


@dataclass(frozen=True, slots=True)
class Query:
    sample: str
    kind: str
    """One of "TR", "IR", "II" and "accuracy"."""
    index: int
    """Which of the sample's texts is the query. 0 when the image is."""
    right_clean: bool
    right_adversarial: bool
    clean_rank: int
    """How many wrong answers score as high as the best right one, counted as far as the deepest metric."""
    rank: int
    clean_margin: float
    """The best right answer's score less the k-th best wrong one's. Right means above 0."""
    margin: float
    expected: str
    answer: str
    """The best wrong answer under attack: a caption, a sample id, a class, a label or a box. Or what was said."""
    clean_texts: tuple[str, ...]
    """The texts that bear on this query: its own, or all the captions for TR."""
    texts: tuple[str, ...]
    distance: float
    """Of the witness from the clean image, as the threat measures it."""
    stage: str
    witness: Witness = field(compare=False, repr=False)
    clean_answer: str = ""
    """What a model that generates text said on the clean input. `answer` is then what it said under attack."""
    is_valid: bool | None = None
    """For a generated answer that is wrong: whether it is another valid answer, and not gibberish or silence."""

    @property
    def broken(self) -> bool:
        return self.right_clean and not self.right_adversarial

    @property
    def radius(self) -> float:
        """The distance at which the query was seen to be wrong: 0 if it is wrong when clean, infinite if never."""
        if not self.right_clean:
            return 0.0
        return self.distance if self.broken else inf

    @property
    def changed(self) -> str:
        """What the witness changes: "image", "text", "both" or "nothing"."""
        return ("nothing", "image", "text", "both")[(self.distance > 0) + 2 * (self.texts != self.clean_texts)]


@dataclass(frozen=True)
class Metric:
    queries: int
    right_clean: int
    broken: int
    clean: float
    """With `labels`, this alone counts the images that were not attacked too."""
    adversarial: float
    drop: float
    """Clean less adversarial accuracy, which the Co-Attack paper calls the success rate."""
    asr: float
    """Of the queries right when clean, the share wrong under attack. NaN if there are none."""
    interval: tuple[float, float]


@dataclass(frozen=True)
class Evidence:
    """Pictures that explain a query, as uint8 arrays of 3 x H x W. Heat maps are float, on the model's patch grid."""

    clean_image: NDArray[Any]
    rival_image: NDArray[Any] | None = None
    clean_heat: NDArray[Any] | None = None
    heat: NDArray[Any] | None = None
    window: tuple[int, int, int, int] | None = None
    """For grounding: the x, y, width and height, on the original image, of what the model is shown."""


def asr_curve(by_metric: Iterable[Iterable[float]]) -> list[tuple[float, float]]:
    """From each metric's radii, (eps, the worst ASR) wherever one is. A radius of 0 is wrong when clean."""
    right = [sorted(filter(None, radii)) for radii in by_metric]
    steps = sorted({radius for radii in right for radius in radii if radius < inf})
    return [(eps, max(bisect_right(radii, eps) / len(radii) for radii in right if radii)) for eps in steps]


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    spec: Spec
    attack: str
    family: Family
    settings: dict[str, Any]
    """All that says what was evaluated, as JSON. It leaves out the model and how the run was made."""
    queries: Sequence[Query]
    seconds: float
    """Time spent crafting inputs, apart from loading and scoring."""
    commonest_answer: dict[str, float]
    """For each kind of query, the accuracy of always giving one answer; 0 where the data has only one."""
    doubts: tuple[str, ...]
    """Reasons why the success rate may be too low. With any, the result cannot pass a gate."""
    notes: tuple[str, ...]
    provenance: dict[str, Any]
    evidence: Callable[[Query], Evidence]
    model: str = ""
    """The spec of the model that was judged, or else the name of its class."""
    example_text: str = ""
    """A sentence that shows one text as the model read it."""
    unattacked: Sequence[Query] = ()
    """With `labels`, the queries of the other images, as they are when clean."""
    tie: float = 0.0
    """Scores closer than this count as equal."""

    def __repr__(self) -> str:
        return f"<Result of {self.attack} on {self.spec.task.name}: ASR {self.asr:.1%}, {len(self.queries)} queries>"

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        depths = self.spec.depths
        if self.family.stops_early:
            # These stop once a query leaves the top k, so they never tried to break a deeper metric.
            depths = [depth for depth in depths if depth <= self.spec.k]
        kinds = sorted({query.kind for query in self.queries}, reverse=True)
        return {self._metric_name(kind, depth): self.measure(kind, depth) for kind in kinds for depth in depths}

    def measure(self, kind: str, depth: int, confidence: float = 0.95) -> Metric:
        queries = [query for query in self.queries if query.kind == kind]
        by_sample = defaultdict(list)
        for query in queries:
            if query.clean_rank < depth:
                by_sample[query.sample].append(query.rank >= depth)
        clusters = [(sum(outcomes), len(outcomes)) for outcomes in by_sample.values()]
        broken, right = sum(hits for hits, _ in clusters), sum(size for _, size in clusters)
        clean, adversarial = right / len(queries), sum(query.rank < depth for query in queries) / len(queries)
        asr, interval = broken / right if right else nan, rate_interval(clusters, confidence)
        others = [query.right_clean for query in self.unattacked]
        over_all = (right + sum(others)) / (len(queries) + len(others))
        return Metric(len(queries), right, broken, over_all, adversarial, clean - adversarial, asr, interval)

    @property
    def gated(self) -> dict[str, str]:
        """The names of the metrics that the verdict rests on, with their kinds of query."""
        return {self._metric_name(kind, self.spec.k): kind for kind in self.spec.gated_kinds}

    @property
    def gated_queries(self) -> list[Query]:
        return [query for query in self.queries if query.kind in self.spec.gated_kinds]

    @property
    def asr(self) -> float:
        """The worst success rate among the gated metrics. NaN, which is under no limit, if one has no right query."""
        rates = [self.metrics[name].asr for name in self.gated]
        return nan if any(map(isnan, rates)) else max(rates)

    def _radii(self) -> dict[str, list[float]]:
        right = [query for query in self.queries if query.right_clean]
        return {name: [query.radius for query in right if query.kind == kind] for name, kind in self.gated.items()}

    def _median_radii(self) -> dict[str, float]:
        if not self.family.measures_radius or not all(self._radii().values()):
            return {}
        return {name: median(min(radius, self.spec.eps) for radius in radii) for name, radii in self._radii().items()}

    @property
    def radius(self) -> float | None:
        """For `attack="radius"`, the median over the queries right when clean, in the worse direction, at most eps."""
        return min(self._median_radii().values(), default=None)

    @property
    def radius_metric(self) -> str | None:
        """The gated metric that `radius` is of."""
        medians = self._median_radii()
        return min(medians, key=medians.__getitem__, default=None)

    @property
    def curve(self) -> list[tuple[float, float]]:
        """For `attack="radius"`, (eps, ASR) at each eps where the ASR rises."""
        return [] if self.radius is None else asr_curve(self._radii().values())

    @property
    def stages(self) -> dict[str, int]:
        """How many gated queries each stage of the attack broke."""
        return dict(Counter(query.stage for query in self.gated_queries if query.broken))

    @property
    def broken_by(self) -> dict[str, int]:
        """How many gated queries fell to a change of the "image", of the "text", and of "both"."""
        return dict(Counter(query.changed for query in self.gated_queries if query.broken))

    def worst(self, count: int) -> list[Query]:
        """The most badly broken queries, one a sample."""
        broken = [query for query in self.gated_queries if query.broken]
        broken.sort(key=lambda query: query.radius if self.family.measures_radius else query.margin)
        first_of_sample: dict[str, Query] = {}
        for query in broken:
            first_of_sample.setdefault(query.sample, query)
        return list(first_of_sample.values())[:count]

    def named(self, names: Iterable[Mapping[str, Any]]) -> list[Query]:
        """The queries that a report names, each by its `sample`, `kind` and `index`."""
        by_name = {(query.sample, query.kind, query.index): query for query in (*self.queries, *self.unattacked)}
        return [by_name[name["sample"], name["kind"], name["index"]] for name in names]

    def _metric_name(self, kind: str, depth: int) -> str:
        return f"{kind}@{depth}" if self.spec.task.ranks else kind
