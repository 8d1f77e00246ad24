"""The built-in readers, behind the same hook as anyone's."""

import re
from collections.abc import Mapping
from pathlib import Path

from pytest_vlprobust.data.readers import exports, refcoco
from pytest_vlprobust.data.readers.archives import unpacked
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder, Request
from pytest_vlprobust.data.readers.folders import manifest_in, read_folder
from pytest_vlprobust.data.readers.hugging_face import read_hugging_face, read_parquet
from pytest_vlprobust.data.readers.json_and_table_files import annotation_rows
from pytest_vlprobust.data.readers.webdataset_shards import read_shards
from pytest_vlprobust.data.samples import Dataset
from pytest_vlprobust.errors import InputError

SAMPLE_SET = Path(__file__).parents[1] / "sample" / "labels.json"
_NUMBER_RANGE = re.compile(r"(.*)\{(\d{1,6})\.\.(\d{1,6})\}(.*)")
_HUB_SPEC = re.compile(r"hf:(?P<name>(?:[A-Za-z]:[\\/])?[^:]+)(?::(?P<config>[^:]+)(?=:))?(?::(?P<split>[^:]+))?")


def pytest_vlp_load_data(
    spec: str, task: str | None, images: Path | None, split: str | None, columns: Mapping[str, str]
) -> Dataset:
    request = Request(task, images, split, columns)
    try:
        if hub := _HUB_SPEC.fullmatch(spec):
            builder = DatasetBuilder(Path(hub["name"]), request._replace(split=_one_split(hub["split"], split)))
            read_hugging_face(hub["name"], builder, hub["config"])
            return builder.dataset(spec)
        return _read_local(spec, request)
    except OSError as error:
        raise InputError(f"{spec} cannot be read: {error}") from error


def _one_split(in_spec: str | None, given: str | None) -> str | None:
    if in_spec and given and in_spec != given:
        raise InputError(f"the data spec asks for the split {in_spec!r}, and split= for {given!r}. Give one.")
    return in_spec or given


def _read_local(spec: str, request: Request) -> Dataset:
    location, paths, split = spec, _paths(spec), request.split
    if not paths:
        location, _, split_in_spec = spec.rpartition(":")
        paths, split = _paths(location), _one_split(split_in_spec, split) if location else None
    if not paths:
        raise InputError(
            f"there is no data at {spec!r}. Give `sample`, an annotation file, a folder or hf:ID, "
            f"each with an optional :SPLIT. Paths start from {Path.cwd()}."
        )
    path = paths[0]
    name = Path(location).name or path.resolve().name
    name, request = f"{name}:{split}" if split else name, request._replace(split=split)
    folder = _as_folder(path) if len(paths) == 1 else None
    if (manifest := manifest_in(folder) if folder else path) and exports.is_manifest(manifest):
        return exports.read_export(manifest, request, name)
    builder = DatasetBuilder(path, request)
    if folder:
        read_folder(folder, builder)
    elif path.name.endswith((".tar", ".tar.gz", ".tgz")):
        read_shards(paths, builder)
    elif path.suffix == ".parquet":
        read_parquet(paths, builder)
    elif len(paths) > 1:
        raise InputError(f"{spec!r} matches {len(paths)} paths. Only .tar and .parquet files can be read together.")
    elif path.suffix in (".p", ".pkl"):
        builder.add(path, refcoco.refs_rows(path, builder))
    else:
        builder.add(path, annotation_rows(path, builder))
    return builder.dataset(name)


def _as_folder(path: Path) -> Path | None:
    if path.is_dir():
        return path
    return unpacked(path) if path.suffix.lower() == ".zip" else None


def _paths(location: str) -> list[Path]:
    """What is at a path, which may stand for several shards: `*.tar` or `{000..009}.tar`."""
    if location == "sample":
        return [SAMPLE_SET]
    path = Path(location).expanduser()
    if location and (path.is_file() or path.is_dir()):
        return [path]
    if (numbers := _NUMBER_RANGE.fullmatch(str(path))) and ":" not in numbers[4]:
        start, first, last, end = numbers.groups()
        return [Path(f"{start}{number:0{len(first)}}{end}") for number in range(int(first), int(last) + 1)]
    return sorted(path.parent.glob(path.name)) if path.name.count("*") == 1 else []
