"""Samples, and the readers that make them."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_vlprobust import registry
from pytest_vlprobust.data.samples import Dataset, Hypothesis, Phrase, Sample

__all__ = ["Dataset", "Hypothesis", "Phrase", "Sample", "load_data"]


def load_data(
    spec: str | PathLike[str] | Iterable[Any] = "sample",
    *,
    task: str | None = None,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
) -> Dataset:
    """Read a data set: `sample`, an annotation file, a folder, `hf:ID[:SPLIT]`, or (image, captions) pairs."""
    if isinstance(spec, Dataset):
        return spec
    if not isinstance(spec, str | PathLike):
        return Dataset([Sample(str(index), image, tuple(captions)) for index, (image, captions) in enumerate(spec)])
    folder = Path(images) if images else None
    data: Dataset = registry.call("pytest_vlp_load_data", spec=str(spec), task=task, images=folder, split=split)
    return data
