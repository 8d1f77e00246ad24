"""Samples, and the readers that make them."""

from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pytest_vlprobust import registry
from pytest_vlprobust.data.dataset_checks import check
from pytest_vlprobust.data.readers import specs
from pytest_vlprobust.data.readers.column_roles import parse_roles
from pytest_vlprobust.data.readers.dataset_builder import Request
from pytest_vlprobust.data.readers.python_objects import read_objects
from pytest_vlprobust.data.samples import Claim, Dataset, Phrase, Question, Sample
from pytest_vlprobust.errors import InputError

__all__ = ["Claim", "Dataset", "Phrase", "Question", "Sample", "load_data"]


def load_data(
    spec: str | PathLike[str] | Iterable[Any] = "sample",
    *,
    task: str | None = None,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
    columns: str | Mapping[str, str] | None = None,
) -> Dataset:
    """Read a data set: `sample`, a file, a folder, `hf:ID`, or (image, captions) pairs. A spec may end in `:SPLIT`."""
    folder = Path(images).expanduser() if images else None
    if folder and not folder.is_dir():
        raise InputError(f"there is no image folder at {folder}. Paths start from {Path.cwd()}.")
    data: object = spec
    roles = parse_roles(columns or {})
    if isinstance(spec, str | PathLike):
        how = {"task": task, "images": folder, "split": split, "columns": roles}
        data = registry.call("pytest_vlp_load_data", specs, spec=fspath(spec), **how)
        split = None
    if not isinstance(data, Dataset):
        data = read_objects(data, Request(task, folder, split, roles))
    check(data)
    return data
