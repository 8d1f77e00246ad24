"""The inputs of one result as files, exactly as they were scored, with all that is needed to score them again."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.engine.prepared_model import arrange
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.progress import progress
from pytest_vlprobust.report.export_folder_upkeep import store
from pytest_vlprobust.report.pictures import as_image
from pytest_vlprobust.runtime.model_input_images import Pixels
from pytest_vlprobust.runtime.uploads import pixels_for

# Each may hold an upload of many megapixels.
THREADS = 4

# By folder, model and data: each sample's file. All the tests of a run have the same gallery, which may be large.
_clean_files: dict[object, dict[str, str]] = {}


def export(folder: Path, result: Result, evaluation: Evaluation | None) -> dict[str, Any]:
    """Write the images, and return their part of the manifest. A property's counterexample has no `evaluation`."""
    task = result.spec.task
    if evaluation is None:
        clean = {query.sample: result.evidence(query).clean_image for query in result.queries}
        samples: list[dict[str, Any]] = [
            {"id": name, "image": _save(folder, "clean", name, image)} for name, image in clean.items()
        ]
        return {"samples": samples, **_witnesses(folder, result)}
    data, attacked = arrange(evaluation.data, result.spec)
    # In retrieval, the images that were not attacked are the wrong answers.
    shown = data if task.ranks else data[:attacked]
    fingerprints = map(result.provenance.get, ("weights", "behaviour", "data"))
    known = _clean_files.setdefault((folder, id(evaluation.model), result.spec.pipeline is None, *fingerprints), {})
    new = [at for at, sample in enumerate(shown) if sample.id not in known or not (folder / known[sample.id]).exists()]
    pixels = pixels_for(evaluation.model, data, torch.device("cpu"), result.spec.pipeline, task.generates())
    known |= _save_clean(folder, pixels, new)
    samples = [{"id": sample.id, "image": known[sample.id], **task.labels(sample)} for sample in shown]
    if task.has_boxes:
        samples = [sample | {"window": pixels.window(at)} for at, sample in enumerate(samples)]
    prompts = task.for_model(evaluation.model).shared_labels(data)
    inside, files = folder.resolve(), [sample.image.resolve() for sample in data if isinstance(sample.image, Path)]
    inputs = [file.relative_to(inside).as_posix() for file in files if file.is_relative_to(inside)]
    return {"tie": result.tie, "inputs": inputs, **prompts, "samples": samples, **_witnesses(folder, result)}


def _save_clean(folder: Path, pixels: Pixels, positions: Sequence[int]) -> dict[str, str]:
    def save(position: int) -> str:
        return _save(folder, "clean", pixels.data[position].id, pixels.original(position))

    names: dict[str, str] = {}
    with ThreadPoolExecutor(THREADS) as pool, progress("exporting", len(positions), "image") as advance:
        for position, name in zip(positions, pool.map(save, positions), strict=True):
            names[pixels.data[position].id] = name
            advance(1)
    return names


def _witnesses(folder: Path, result: Result) -> dict[str, Any]:
    numbers: dict[tuple[str, str, tuple[str, ...]], int] = {}
    number_of = {}
    for witness, sample in {query.witness: query.sample for query in result.queries}.items():
        image = _save(folder, "attacked", sample, witness.image)
        number_of[witness] = numbers.setdefault((sample, image, witness.texts), len(numbers))
    return {
        "witnesses": [{"sample": sample, "image": image, "texts": texts} for sample, image, texts in numbers],
        "queries": [
            {each.name: getattr(query, each.name) for each in fields(Query)} | {"witness": number_of[query.witness]}
            for query in result.queries
        ],
    }


def _save(folder: Path, subfolder: str, sample: str, image: NDArray[Any]) -> str:
    content = BytesIO()
    if image.dtype == np.uint8:
        as_image(image).save(content, "PNG", compress_level=1)
    else:
        np.save(content, image)  # A PNG would round it, and rounding can undo an attack.
    return store(folder, subfolder, sample, content.getvalue(), ".png" if image.dtype == np.uint8 else ".npy")
