"""One result of an export as samples: each attacked image, with the texts that it was scored on and their labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pytest_vlprobust.data.images import StoredImage, image_size, image_stamp, open_image
from pytest_vlprobust.data.readers.image_paths import is_file
from pytest_vlprobust.data.samples import Box, Phrase, Sample
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.units import LEVELS

_LISTS_OF_TEXTS = ("captions", "hypotheses", "phrases", "questions")
_LABELS_READ_AS_THEY_ARE = ("captions", "label", "proposals", "group", "questions")
_KINDS_ANSWERED_BY_IMAGES = ("IR", "II")
# In levels. A smaller change is the error of float32, and none of the attack's.
_LEAST_CHANGE = 1e-3

Query = dict[str, Any]


@dataclass(frozen=True, slots=True)
class OffGridImage(StoredImage):
    """Float pixels as 8 bits. They are rounded away from the clean image, since the nearest level may be its own."""

    file: Path
    clean: Path

    def __str__(self) -> str:
        return str(self.file)

    def fetch(self) -> Image.Image:
        clean = np.asarray(open_image(self.clean))
        change = np.moveaxis(np.load(self.file), 0, 2) * LEVELS - clean
        levels = clean + np.sign(change) * np.ceil(np.abs(change) - _LEAST_CHANGE)
        return Image.fromarray(levels.clip(0, LEVELS).astype(np.uint8))

    def stamp(self) -> object:
        return image_stamp(self.file), image_stamp(self.clean)


class ExportedSamples:
    def __init__(self, result: dict[str, Any], folder: Path) -> None:
        self._result, self._folder = result, folder
        self.notes: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The ids that each applies to."""
        self._ids = {entry["id"] for entry in result["samples"]}

    def samples(self) -> list[Sample]:
        # By sample and image. Witnesses that differ only in their texts are one sample.
        queries_of: defaultdict[str, dict[str, list[Query]]] = defaultdict(lambda: defaultdict(list))
        for query in self._result["queries"]:
            queries_of[query["sample"]][self._result["witnesses"][query["witness"]]["image"]].append(query)
        samples = []
        for entry in self._result["samples"]:
            clean = self._clean(entry)
            if by_image := queries_of.get(clean.id):
                attacked = self._attacked(clean, by_image)
                samples += [self._with_boxes_moved(each, entry) for each in attacked] if clean.phrases else attacked
            else:
                self._note("Images that were not attacked are included clean, as the wrong answers", clean.id)
                samples.append(replace(clean, image=self._file(entry["image"])))
        if any(each["kind"] in _KINDS_ANSWERED_BY_IMAGES for each in self._result["queries"]):
            self._note(
                "Attacked images take the clean ones' places among the answers, so a query that was broken may be "
                "right here. For the attack's own figures, see",
                self._result["test"],
            )
        return samples

    def _note(self, what: str, where: str) -> None:
        self.notes[what][where] = None

    def _file(self, name: str) -> Path:
        if not is_file(path := self._folder / name):
            raise InputError(f"the export in {self._folder} lacks {name}. Copy the whole folder, or export it again.")
        return path

    def _clean(self, entry: dict[str, Any]) -> Sample:
        labels: dict[str, Any] = {name: entry[name] for name in _LABELS_READ_AS_THEY_ARE if name in entry}
        for name, label in (("hypotheses", "label"), ("phrases", "box")):
            # A user's own task exports these as pairs.
            labels[name] = [
                (each["text"], each[label]) if isinstance(each, dict) else each for each in entry.get(name, ())
            ]
        return Sample(entry["id"], self._folder / entry["image"], **labels)

    def _attacked(self, clean: Sample, by_image: dict[str, list[Query]]) -> list[Sample]:
        group = clean.group
        if group is None and clean.captions and len(by_image) > 1:
            group = f"images of {clean.id}"  # Or each would be a wrong answer for the others' captions.
        # The first keeps the id, so that `samples=` picks the attacked images before the clean ones.
        ids = (id_ for number in count(2) if (id_ := f"{clean.id}#{number}") not in self._ids)
        samples: list[Sample] = []
        for name, queries in by_image.items():
            id_ = next(ids) if samples else clean.id
            image: Path | OffGridImage = self._file(name)
            if name.endswith(".npy"):
                self._note("Rounded float pixels to 8 bits, away from the clean image, by up to 1/255", id_)
                image = OffGridImage(self._folder / name, self._file(str(clean.image)))
            samples.append(replace(clean, id=id_, image=image, group=group, **_attacked_texts(clean, queries)))
        return samples

    def _with_boxes_moved(self, sample: Sample, entry: dict[str, Any]) -> Sample:
        """From the original image to the exported one, which shows only its `window`."""
        if "size" not in entry:
            self._note("Left out boxes that were exported without the size of their image", sample.id)
            return replace(sample, phrases=(), proposals=())
        # The first release wrote no window, and took the model to see the whole image.
        window, size = entry.get("window", (0, 0, *entry["size"])), image_size(sample.image)
        phrases = [Phrase(text, moved) for text, box in sample.phrases if (moved := _moved(box, window, size))]
        if len(phrases) < len(sample.phrases):
            self._note("Left out phrases whose boxes lie outside the model's crop", sample.id)
        proposals = filter(None, (_moved(box, window, size) for box in sample.proposals))
        return replace(sample, phrases=tuple(phrases), proposals=tuple(proposals))


def _attacked_texts(clean: Sample, queries: Sequence[Query]) -> dict[str, Any]:
    """The list that the task took its texts from, with only those that these queries were scored on."""
    changes = {
        (query["index"] + at, before, after): None
        for query in queries
        for at, (before, after) in enumerate(zip(query["clean_texts"], query["texts"], strict=True))
    }
    if not changes:
        return {}
    for name in _LISTS_OF_TEXTS:
        items = getattr(clean, name)
        texts = dict(enumerate(getattr(item, "text", item) for item in items))
        if all(texts.get(at) == before for at, before, _ in changes):
            return {name: [after if name == "captions" else items[at]._replace(text=after) for at, _, after in changes]}
    raise InputError(f"the attacked texts of {clean.id!r} are not among its exported labels, so they cannot be read.")


def _moved(box: Box, window: Sequence[float], size: tuple[int, int]) -> Box | None:
    """The part of a box that is inside the window, on an image of this size that shows the window."""
    spans = []
    for axis, side in enumerate(size):
        edges = box[axis], box[axis] + box[axis + 2]
        start, end = (min(max((edge - window[axis]) * side / window[axis + 2], 0), side) for edge in edges)
        spans.append((start, end - start))
    (x, width), (y, height) = spans
    return (x, y, width, height) if width > 0 and height > 0 else None
