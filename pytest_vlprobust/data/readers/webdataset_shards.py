"""WebDataset shards: tar files in which the members that share a key are one row."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.images import IMAGE_SUFFIXES, StoredImage, image_digest, image_stamp
from pytest_vlprobust.data.readers import side_files
from pytest_vlprobust.data.readers.column_names import recognise
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, PlacedRow
from pytest_vlprobust.data.readers.text_decoding import check_size, decode, parse_json, read_text, refuse_lfs_pointer
from pytest_vlprobust.errors import InputError


@dataclass(frozen=True, slots=True)
class TarMember(StoredImage):
    shard: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"

    def fetch(self) -> bytes:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def stamp(self) -> object:
        return image_stamp(self.shard)

    def text(self) -> str:
        check_size(self, self.size)
        return decode(self.fetch(), self)


def read_shards(shards: Sequence[Path], builder: DatasetBuilder) -> None:
    builder.folders.insert(0, shards[0].parent)
    if names_file := side_files.find(builder.folders, "classnames.txt"):
        builder.class_names = side_files.lines_of(names_file)
    count_file = shards[0].parent / "nshards.txt"
    if count_file.is_file() and (count := read_text(count_file).strip()) != str(len(shards)):
        builder.note("Read only some of the shards that nshards.txt counts", f"{len(shards)} of {count:.20}")
    for shard in shards:
        builder.add(shard, _rows(shard.absolute(), builder))


def _members(shard: Path) -> list[TarMember]:
    refuse_lfs_pointer(shard)
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            entries = [entry for entry in archive if not entry.isdir()]
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end.
                raise tarfile.ReadError("it stops before its end marker")
    except tarfile.TarError as error:
        raise InputError(f"{shard} is not a whole, uncompressed tar file: {error}. Restore or decompress it.") from None
    if links := [entry.name for entry in entries if not entry.isfile() or entry.issparse()]:
        raise InputError(f"{shard}: {links[0]} is not a plain file. Pack it with `tar -h --hard-dereference`.")
    return [TarMember(shard, posixpath.normpath(entry.name), entry.offset_data, entry.size) for entry in entries]


def _rows(shard: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    by_key: defaultdict[str, dict[str, TarMember]] = defaultdict(dict)
    for member in _members(shard):
        folder, name = posixpath.split(member.name)
        stem, _, extension = name.partition(".")
        if not stem:  # Hidden files, such as those that macOS adds.
            continue
        if by_key[posixpath.join(folder, stem)].setdefault(extension.lower(), member) is not member:
            raise InputError(f"{shard} holds {member.name} twice. Give each row its own key.")
    for key, members in by_key.items():
        images = [member for extension, member in members.items() if f".{extension}" in IMAGE_SUFFIXES]
        if len(images) == 1:
            image = FoundImage(images[0], images[0].name, image_digest(images[0]))
            yield key, {**_labels(members, builder.class_names), "image": image}
        elif images or members.keys() & {"txt", "json", "cls"}:
            raise InputError(f"{shard}, {key}: a row needs one image, and this one has {', '.join(members)}.")
        else:
            builder.note("Left out members that are neither an image nor its labels", key)


def _labels(members: dict[str, TarMember], class_names: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if member := members.get("json"):
        row = parse_json(member.text(), member)
        if not isinstance(row, dict):
            raise InputError(f'{member}: expected an object such as {{"caption": "A dog."}}.')
    if member := members.get("txt"):
        for key in recognise(tuple(row)).texts:  # img2dataset writes the caption to both.
            del row[key]
        row["txt"] = member.text()
    if member := members.get("cls"):
        number = member.text().strip()
        if not number.isdecimal() or int(number) >= len(class_names):
            raise InputError(f"{member}: class {number!r} has no name. List one on each line of classnames.txt.")
        row["label"] = class_names[int(number)]
    return row
