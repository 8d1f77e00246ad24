"""Files beside a data set that say how to read it: prompts, the names of classes, and the images of a split."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

from pytest_vlprobust.data.label_checks import as_template, first_few
from pytest_vlprobust.data.readers.text_decoding import numbered_lines, parse_json, read_text
from pytest_vlprobust.errors import InputError

TEMPLATES_FILE = "zeroshot_classification_templates.txt"
CLASS_LISTS = ("classnames.txt", "classes.txt", "cat_to_name.json", "imagenet_class_index.json")
# Kaggle keeps ImageNet's names four folders above the images of a split.
FOLDERS_ABOVE_IMAGENET = 4
LARGEST_MAPPING_BYTES = 8 << 20
_SYNSET = re.compile(r"n\d{8}")
_SYNSET_LINE = re.compile(r'^\W*(n\d{8})[ \t,:]+(?:\d+[ \t,]+)?"?([^\W\d][^"\t\n]*)', re.MULTILINE)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?")
_NUMBERED_LINES = (
    re.compile(r"""\{?\s*(?P<number>\d{1,9})[ \t,:.]+['"]?(?P<name>.+?)['"]?[,}]?"""),
    re.compile(r"(?P<name>.+?)[ \t,:]+(?P<number>\d{1,9})"),
)
MOST_WORDS_IN_A_NAME = 3


class Taken[T](NamedTuple):
    content: T
    source: str


def _nearby(folders: Sequence[Path], above: int = 1) -> list[Path]:
    """Benchmarks keep such files above the folder of each split."""
    return list(
        dict.fromkeys(each for folder in folders for each in (folder.absolute(), *folder.resolve().parents[:above]))
    )


def find(folders: Sequence[Path], *names: str) -> Path | None:
    return next((each / name for each in _nearby(folders) for name in names if (each / name).is_file()), None)


def lines_of(file: Path) -> list[str]:
    return [line.strip() for _, line in numbered_lines(read_text(file))]


def templates(folders: Sequence[Path]) -> Taken[list[str]] | None:
    """CLIP_benchmark's, which have {c} for the class."""
    if not (file := find(folders, TEMPLATES_FILE)):
        return None
    try:
        return Taken([as_template(line.replace("{c}", "{}")) for line in lines_of(file)], file.name)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def split_list(split: str, folders: Sequence[Path]) -> Path | None:
    """Such as Flickr8k's Flickr_8k.testImages.txt, or Flickr30K Entities' test.txt."""
    return find(folders, f"Flickr_8k.{split}Images.txt", f"{split}.txt")


def listed_in(file: Path, names: Iterable[str]) -> tuple[set[str], list[str]]:
    """The names that a list's lines stand for, and the lines that stand for none. They may omit folders or a suffix."""
    by_ending = defaultdict(set)
    for name in names:
        parts = name.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            by_ending[ending].add(name)
            by_ending[posixpath.splitext(ending)[0]].add(name)
    found = {line: by_ending[posixpath.normpath(line.replace("\\", "/"))] for line in lines_of(file)}
    if unclear := [line for line, matches in found.items() if len(matches) > 1]:
        raise InputError(f"{file}: {unclear[0]!r} may be {first_few(sorted(found[unclear[0]]), separator=' or ')}.")
    if not any(found.values()):
        raise InputError(f"{file} names no image of the data. It must have one image's name on each line.")
    return set().union(*found.values()), [line for line, matches in found.items() if not matches]


def class_names(labels: Collection[str], folders: Sequence[Path]) -> Taken[Mapping[str, str]] | None:
    """Names for the labels that are WordNet's ids, or numbers with a list of names beside them, if most are such."""
    synsets = set(filter(_SYNSET.fullmatch, labels))
    if 2 * len(synsets) > len(labels):
        for candidates in _synset_names(folders):
            fitting: list[Taken[Mapping[str, str]]] = [
                Taken(_shortest({id_: names[id_] for id_ in synsets}), source)
                for names, source in candidates
                if names.keys() >= synsets
            ]
            # Definitions and counts are kept by the same ids.
            if best := min(filter(_are_names, fitting), key=_words, default=None):
                return best
        raise InputError(
            f"the classes {first_few(sorted(synsets), 3)} are WordNet ids, which a model cannot read. Put their names "
            "in a LOC_synset_mapping.txt beside the data, with an id, a space and a name on each line."
        )
    numbers = {label: str(int(float(label))) for label in labels if _NUMBER.fullmatch(label)}
    if 2 * len(numbers) > len(labels) and (file := find(folders, *CLASS_LISTS)):
        names = _read_names(file)
        if unnamed := sorted(set(numbers.values()) - names.keys()):
            raise InputError(f"{file} has no name for the class {unnamed[0]}. Unnumbered lines count from 0.")
        return Taken({label: names[number] for label, number in numbers.items()}, file.name)
    return None


def _words(found: Taken[Mapping[str, str]]) -> float:
    return fmean(len(name.split()) for name in found.content.values())


def _are_names(found: Taken[Mapping[str, str]]) -> bool:
    return _words(found) <= MOST_WORDS_IN_A_NAME and not all(re.search(r"\d", name) for name in found.content.values())


def _synset_names(folders: Sequence[Path]) -> Iterator[list[Taken[Mapping[str, str]]]]:
    """Those of each folder in turn. Every project calls this file something else, so it is known by its content."""
    for folder in _nearby(folders, FOLDERS_ABOVE_IMAGENET):
        found: list[Taken[Mapping[str, str]]] = []
        for file in sorted(file for suffix in ("txt", "json", "csv") for file in folder.glob(f"*.{suffix}")):
            with suppress(InputError, OSError):
                if file.stat().st_size <= LARGEST_MAPPING_BYTES:
                    found.append(Taken(_read_names(file), file.name))
        yield found
    from timm.data.imagenet_info import ImageNetInfo  # It imports torch.

    for subset in ("imagenet-1k", "imagenet-22k"):
        yield [Taken(cast("dict[str, str]", ImageNetInfo(subset).label_descriptions(as_dict=True)), "WordNet")]


def _read_names(file: Path) -> dict[str, str]:
    """By WordNet id and by number, as far as the file gives each."""
    text = read_text(file)
    if file.suffix == ".json":
        content, names = parse_json(text, file), dict[str, str]()
        for key, value in content.items() if isinstance(content, dict) else ():
            # Keras lists the id and the name under each number.
            parts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
            if words := [each for each in parts if not _SYNSET.fullmatch(each)]:
                names |= dict.fromkeys([key, *filter(_SYNSET.fullmatch, parts)], words[0].replace("_", " "))
        return names
    if synsets := [(id_, name.strip().replace("_", " ")) for id_, name in _SYNSET_LINE.findall(text)]:
        # A list of images with their classes repeats each id.
        is_mapping = len(dict(synsets)) == len(synsets)
        return dict(synsets) | {str(at): name for at, (_, name) in enumerate(synsets)} if is_mapping else {}
    lines = [line.strip() for _, line in numbered_lines(text) if not line.startswith("#")]
    for layout in _NUMBERED_LINES:
        rows = [match for line in lines if (match := layout.fullmatch(line))]
        has_header = len(rows) == len(lines) - 1 > 1 and not layout.fullmatch(lines[0])
        if len(rows) == len(lines) or has_header:
            return {str(int(row["number"])): row["name"] for row in rows}
    return dict(zip(map(str, count()), lines, strict=False))


def _shortest(names: Mapping[str, str]) -> dict[str, str]:
    """WordNet lists synonyms. The first will do, unless another class starts with it too."""
    firsts = {label: name.partition(",")[0].strip() for label, name in names.items()}
    counts = Counter(firsts.values())
    return {label: first if counts[first] == 1 else names[label] for label, first in firsts.items()}
