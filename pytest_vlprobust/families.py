"""The kinds of attack, with all that the engine, the verdict and the reports need to know of each."""

from enum import StrEnum


class Family(StrEnum):
    CUSTOM = "custom"
    PUBLISHED = "paper"
    ADAPTIVE = "adaptive"
    RADIUS = "radius"
    SCORES_ONLY = "scores"
    CORRUPTION = "corruption"

    @property
    def has_budget(self) -> bool:
        """Whether eps and words hold it. A corruption has its own severity."""
        return self is not Family.CORRUPTION

    @property
    def follows_gradients(self) -> bool:
        return self.has_budget and self is not Family.SCORES_ONLY

    @property
    def measures_radius(self) -> bool:
        """Whether its figure is the least change that breaks each query, in place of a success rate."""
        return self is Family.RADIUS

    @property
    def stops_early(self) -> bool:
        """Whether it asks the judge as it goes, and leaves a query once that is broken."""
        return self in (Family.ADAPTIVE, Family.RADIUS, Family.SCORES_ONLY)

    @property
    def is_fixed_recipe(self) -> bool:
        """Whether it takes set steps whatever happens, and so cannot get round a masked gradient."""
        return self is Family.PUBLISHED

    @property
    def takes_any_threat(self) -> bool:
        """The others have steps, or severities, that are sized for L-infinity."""
        return self.stops_early or self.is_users_own

    @property
    def is_users_own(self) -> bool:
        return self is Family.CUSTOM

    @property
    def default_max_asr(self) -> float | None:
        return {Family.RADIUS: None, Family.CORRUPTION: 0.1}.get(self, 0.5)
