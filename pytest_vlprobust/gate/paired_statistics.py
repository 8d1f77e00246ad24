"""The statistics of a paired comparison, with an image and its queries as one unit."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil, exp, expm1, inf, log, log1p, log2, sqrt
from statistics import NormalDist, fmean, median, pstdev

import numpy as np

MOST_IMAGES_ENUMERATED = 16
LEAST_DRAWS = 20_000
FLOOR_OF_MEDIAN = 1 / 8
POWER = 0.8
LEAST_SCATTER = 0.1
"""The standard deviation assumed of an image's log radius ratio, until a larger one is seen."""

Radii = Mapping[str, Sequence[float]]


def sign_flip_p(losses: Sequence[float], draws: int = LEAST_DRAWS) -> float:
    """The chance of a total loss this large, were each image as likely to gain as to lose by its amount."""
    # The total after flipping some signs is at least the observed one when the flipped losses sum to 0 or less.
    changed = [loss for loss in losses if loss]
    if len(changed) <= MOST_IMAGES_ENUMERATED:
        flipped = np.zeros(1)
        for loss in changed:
            flipped = np.concatenate([flipped, flipped + loss])
    else:
        generator, flipped = np.random.default_rng(0), np.zeros(draws)
        for loss, count in sorted(Counter(changed).items()):
            flipped[1:] += loss * generator.binomial(count, 0.5, draws - 1)  # The first draw is the observed one.
    return float(np.mean(flipped <= 1e-9))


class PairedTest(ABC):
    """One metric of a baseline, against which other outcomes of the same queries are tested."""

    default_max_regression: float

    def __init__(self, before: Radii, alpha: float) -> None:
        self.before, self.alpha = before, alpha
        self.queries = sum(map(len, before.values()))
        self.fewest_images = ceil(-log2(alpha))
        """That must all get worse for a result to be beyond chance."""

    @abstractmethod
    def score(self, radius: float) -> float:
        """What a query's outcome is worth. Scores are averaged."""

    @abstractmethod
    def as_level(self, mean_score: float) -> float: ...

    @abstractmethod
    def as_loss(self, fall_in_score: float) -> float: ...

    @staticmethod
    @abstractmethod
    def amount(loss: float) -> str:
        """In words."""

    @abstractmethod
    def detectable(self, after: Radii) -> float:
        """The smallest loss that this many images can tell from chance."""

    @abstractmethod
    def images_to_detect(self, loss: float) -> int: ...

    def level(self, radii: Radii) -> float:
        return self.as_level(fmean(self.score(radius) for each in radii.values() for radius in each))

    def falls(self, after: Radii) -> list[float]:
        """By image, how far the scores of its queries fell in all."""
        return [sum(map(self.score, radii)) - sum(map(self.score, after[at])) for at, radii in self.before.items()]

    def loss(self, after: Radii) -> float:
        return self.as_loss(sum(self.falls(after)) / self.queries)

    def p_value(self, after: Radii) -> float:
        return sign_flip_p(self.falls(after), max(LEAST_DRAWS, ceil(20 / self.alpha)))

    def images_to_settle(self, after: Radii) -> int:
        """How many images would probably show this loss to be beyond chance, were they to fare as these did."""
        falls, normal = self.falls(after), NormalDist()
        seen = sum(falls) / sqrt(sum(fall**2 for fall in falls))
        wanted = normal.inv_cdf(1 - self.alpha) + normal.inv_cdf(POWER)
        times = max((wanted / seen) ** 2, self.fewest_images / sum(fall > 0 for fall in falls))
        return max(ceil(times * len(falls)), len(falls) + 1)

    @property
    def all_wrong(self) -> Radii:
        return {sample: [0.0] * len(radii) for sample, radii in self.before.items()}

    @property
    def images_with_something_to_lose(self) -> int:
        return sum(fall > 0 for fall in self.falls(self.all_wrong))

    def can_fail(self, max_regression: float) -> bool:
        return self.images_with_something_to_lose >= self.fewest_images and self.loss(self.all_wrong) > max_regression


class RobustAccuracy(PairedTest):
    """The share of queries right when clean and under attack. A loss is a difference of shares."""

    default_max_regression = 0.02

    def score(self, radius: float) -> float:
        return float(radius == inf)

    def as_level(self, mean_score: float) -> float:
        return mean_score

    def as_loss(self, fall_in_score: float) -> float:
        return fall_in_score

    @staticmethod
    def amount(loss: float) -> str:
        return f"{100 * loss:.1f} points"

    def detectable(self, after: Radii) -> float:
        """At best: one query lost on each of the fewest images, and none gained."""
        return self.fewest_images / self.queries

    def images_to_detect(self, loss: float) -> int:
        return ceil(len(self.before) * self.detectable(self.before) / loss - 1e-9)


class GeometricRadius(PairedTest):
    """The geometric mean of the radius. A loss is relative."""

    default_max_regression = 0.1

    def __init__(self, before: Radii, alpha: float, ceiling: float) -> None:
        super().__init__(before, alpha)
        right = [min(radius, ceiling) for radii in before.values() for radius in radii if radius]
        # With no floor, one query on the edge of being wrong would outweigh all the others.
        self.floor, self.ceiling = median(right or [ceiling]) * FLOOR_OF_MEDIAN, ceiling

    def score(self, radius: float) -> float:
        return log(min(max(radius, self.floor), self.ceiling) if radius else self.floor / 2)

    def as_level(self, mean_score: float) -> float:
        return exp(mean_score)

    def as_loss(self, fall_in_score: float) -> float:
        return -expm1(-fall_in_score)

    @staticmethod
    def amount(loss: float) -> str:
        return f"{loss:.1%}"

    def detectable(self, after: Radii) -> float:
        """The loss that is caught half the time, given how much the images differ in theirs."""
        images = len(self.before)
        scatter = max(LEAST_SCATTER, pstdev(self.falls(after)) * images / self.queries)
        return self.as_loss(NormalDist().inv_cdf(1 - self.alpha) * scatter / sqrt(images))

    def images_to_detect(self, loss: float) -> int:
        return ceil((NormalDist().inv_cdf(1 - self.alpha) * LEAST_SCATTER / log1p(-loss)) ** 2)
