"""A baseline: one model's outcomes, query by query, in a small JSON file."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from hashlib import sha256
from math import inf
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Self

from filelock import FileLock

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import atomic_write, cache_home
from pytest_vlprobust.gate.failure_text import quoted
from pytest_vlprobust.gate.measurement import Measurement, Query
from pytest_vlprobust.units import Unit

FORMAT = 1
ACCURACY, RADIUS = "robust accuracy", "radius"
UNATTACKED = "clean accuracy of the other images"
"""A metric of a gate with `labels`. Its queries are wrong, or else count as robust."""
# Each outcome reads as a radius. Where none is sought, all that counts of "broken" is that it is finite.
_RADIUS_OF_WORD = {"wrong": 0.0, "broken": 1.0, "robust": inf}


@dataclass(frozen=True)
class Entry:
    """One evaluation. Its settings alone identify it."""

    model: str
    weights: str
    data: str
    measure: str
    settings: dict[str, Any]
    outcomes: dict[str, dict[str, str]]
    """By gated metric and sample, a word for each query: wrong, robust, broken, or the radius, in the unit's scale."""

    @classmethod
    def of(cls, result: Measurement, model: str = "") -> Self:
        measure = RADIUS if result.family.measures_radius else ACCURACY
        outcomes = {}
        for metric, kind in result.gated.items():
            words = defaultdict(list)
            for query in sorted(result.queries, key=lambda query: (query.sample, query.index)):
                if query.kind == kind:
                    words[query.sample].append(_word(query, measure, result.spec.unit))
            outcomes[metric] = {sample: " ".join(each) for sample, each in words.items()}
        if result.unattacked:
            outcomes[UNATTACKED] = {
                query.sample: _word(query, measure, result.spec.unit) for query in result.unattacked
            }
        provenance = result.provenance
        return cls(model, provenance["weights"], provenance["data_name"], measure, result.settings, outcomes)

    def radii(self, metric: str) -> dict[str, list[float]]:
        """By sample, each query's radius: 0 if it is wrong when clean, infinite if it was not broken."""
        return {
            sample: [_radius(word, self.unit) for word in words.split()]
            for sample, words in self.outcomes[metric].items()
        }

    @property
    def shape(self) -> frozenset[tuple[str, str, int]]:
        """How many queries each metric has of each sample. Entries can be paired only if theirs are equal."""
        return frozenset(
            (metric, sample, len(radii)) for metric in self.outcomes for sample, radii in self.radii(metric).items()
        )

    def is_outdated_by(self, settings: Mapping[str, Any]) -> bool:
        """Whether these are the same test, but for a later revision of the attack, which may have other options."""
        revisions = self.settings.get("revision"), settings.get("revision")
        others = (self.settings.keys() | settings.keys()) - {"revision", "options"}
        same_test = all(self.settings.get(name) == settings.get(name) for name in others)
        return same_test and None not in revisions and revisions[0] < revisions[1]  # type: ignore[operator]

    @property
    def unit(self) -> Unit:
        return Unit.of(self.settings)

    @property
    def key(self) -> str:
        return json.dumps(self.settings, sort_keys=True)

    @property
    def label(self) -> str:
        settings = self.settings
        budget = settings["eps"] and f" at {self.unit.show(self.unit.parse('eps', settings['eps']))}"
        return f"{settings['attack']} on {settings['task']}{budget or ''}"


def _word(query: Query, measure: str, unit: Unit) -> str:
    if not query.broken:
        return "robust" if query.right_clean else "wrong"
    return f"{query.radius * unit.scale:.4g}" if measure == RADIUS else "broken"


def _radius(word: str, unit: Unit) -> float:
    return _RADIUS_OF_WORD[word] if word in _RADIUS_OF_WORD else float(word) / unit.scale


@dataclass(frozen=True)
class Baseline:
    path: Path
    entries: Sequence[Entry]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            text = path.read_bytes()
        except FileNotFoundError:
            raise InputError(f"there is no baseline at {path}. Record one with --vlp-save=FILE.") from None
        except OSError as error:
            raise InputError(f"cannot read the baseline {path}: {error.strerror}.") from None
        try:
            content = json.loads(text)
            version = content["format"]
            if version <= FORMAT:
                return cls(path, _checked([Entry(**each) for each in content["entries"]]))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged, or is not a baseline ({type(error).__name__}: {error}). "
                "If it should be one, restore it from version control. To record a new one, name another file."
            ) from None
        raise InputError(f"{path} is in format {version}, and this version reads {FORMAT}. Upgrade pytest-vlprobust.")

    def entry_for(self, settings: Mapping[str, Any]) -> Entry:
        """The entry with these settings, else an error that names how the nearest one differs."""
        nearest = min(self.entries, key=lambda entry: len(_differences(settings, entry)))
        if differences := _differences(settings, nearest):
            if stale := next((entry for entry in self.entries if entry.is_outdated_by(settings)), None):
                raise InputError(
                    f"the entry for {stale.label} in {self.path} was measured by an earlier version of that attack, so "
                    f"its figures are not comparable. Record it again: run this test on {quoted(stale.model)} with "
                    f"--vlp-save={self.path}."
                )
            raise InputError(
                f"no entry in {self.path} fits this test: {'; '.join(differences)}. "
                f"That is against the nearest entry, {nearest.label}. Use its settings, "
                "or record this test on the baseline's model with --vlp-save=FILE."
            )
        return nearest


def _checked(entries: list[Entry]) -> list[Entry]:
    if not entries or len({entry.key for entry in entries}) < len(entries):
        raise ValueError("it must hold one or more entries, all different")
    for entry in entries:
        if not entry.label or entry.measure not in (ACCURACY, RADIUS) or not entry.outcomes:
            raise ValueError("an entry has no measure or no outcomes")
        for metric in entry.outcomes:
            by_sample = entry.radii(metric).values()
            if not by_sample or not all(radii and all(radius >= 0 for radius in radii) for radii in by_sample):
                raise ValueError(f"outcomes of {metric} are missing or out of range")
    return entries


def _differences(settings: Mapping[str, Any], entry: Entry) -> list[str]:
    def flat(each: Mapping[str, Any]) -> dict[str, Any]:
        # Two attacks have different options and revisions, which says no more than their names do.
        same_attack = settings["attack"] == entry.settings["attack"]
        details = {**each.get("options", {}), "the attack's revision": each.get("revision")} if same_attack else {}
        plain = {name: value for name, value in each.items() if name not in ("options", "revision")}
        return plain | {"norm": Unit.of(each).norm} | details

    here, there = flat(settings), flat(entry.settings)
    return [
        f"the data's images or labels are not those of the baseline's {quoted(entry.data)}"
        if name == "data"
        else f"{name} is {here.get(name)!r} here and {there.get(name)!r} in the baseline"
        for name in here | there
        if here.get(name) != there.get(name)
    ]


def save(path: Path, entries: Sequence[Entry], check: Callable[[Sequence[Entry]], object] = len) -> Baseline:
    """Add the entries to the file, or replace those of the same tests. On any failure the file is as it was.

    `check` is shown the file's entries while no other run can change them, and may raise.
    """
    if any(len(weights) > 1 for weights in _weights_by_task(entries).values()):
        raise InputError(f"a baseline holds one model, and this run tested {_names(entries)}. Record each on its own.")
    new = {entry.key: entry for entry in entries}
    try:
        with _locked(path):
            old = Baseline.read(path).entries if path.exists() else []
            check(old)
            current = [entry for entry in old if not any(entry.is_outdated_by(each.settings) for each in entries)]
            kept = {entry.key: entry for entry in current if entry.key not in new}
            if kept and not _same_model(current, entries):
                raise InputError(
                    f"a baseline holds one model, and {path} has entries for other weights ({_names(old)}) that this "
                    f"run did not replace: {', '.join(entry.label for entry in kept.values())}. "
                    "Run all of its tests together, delete the file, or save to another."
                )
            merged = [entry for _, entry in sorted((kept | new).items())]
            with atomic_write(path) as file:
                content = {"format": FORMAT, "entries": list(map(asdict, merged))}
                file.write(json.dumps(content, indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}.") from None
    return Baseline(path, merged)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is kept out of the user's repository. With nowhere to keep it, saving matters more than locking."""
    name = f"vlprobust-{sha256(bytes(path.resolve())).hexdigest()}.lock"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(cache_home() / "locks" / name))
        except OSError:
            with suppress(OSError):
                stack.enter_context(FileLock(Path(gettempdir(), name)))
        yield


def _weights_by_task(entries: Iterable[Entry]) -> dict[str, set[str]]:
    """One model, such as ALBEF, may have a checkpoint for each task."""
    found = defaultdict(set)
    for entry in entries:
        found[entry.settings["task"]].add(entry.weights)
    return found


def _same_model(old: Sequence[Entry], new: Sequence[Entry]) -> bool:
    shares_weights = not {entry.weights for entry in old}.isdisjoint(entry.weights for entry in new)
    return shares_weights and all(len(weights) == 1 for weights in _weights_by_task([*old, *new]).values())


def _names(entries: Iterable[Entry]) -> str:
    return " and ".join(sorted({quoted(entry.model) for entry in entries}))
