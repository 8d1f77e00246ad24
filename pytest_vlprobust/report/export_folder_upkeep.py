"""The folder of `--vlp-export`, which may also hold the user's own files.

A file of ours ends in a digest of its name and content. So it is known as ours even after a crash that left no
manifest, and it stops being ours once the user renames or edits it.
"""

import json
import re
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import atomic_write
from pytest_vlprobust.report.records import EXPORT, FORMAT, Findings, to_json, without_attachments

MANIFEST = "manifest.json"
WRITER = "pytest-vlprobust"
SUBFOLDERS = ("attacked", "clean")
LONGEST_LABEL = 40


def _name(label: str, content: bytes, suffix: str) -> str:
    return f"{label}-{xxh3_64_hexdigest(ascii(label).encode() + content)}{suffix}"


def store(folder: Path, subfolder: str, sample: str, content: bytes, suffix: str) -> str:
    """Write a file, and return its path from `folder`."""
    label = "_".join(re.findall("[a-z0-9]+", sample.lower()))[-LONGEST_LABEL:] or "image"
    name = f"{subfolder}/{_name(label, content, suffix)}"
    path = folder / name
    if not (path.is_file() and path.read_bytes() == content):
        with atomic_write(path) as file:
            file.write(content)
    return name


def check(folder: Path) -> None:
    if (folder / MANIFEST).exists() and not _is_our_manifest(folder / MANIFEST):
        raise InputError(f"it holds a {MANIFEST} that {WRITER} did not write")


def prepare(folder: Path) -> None:
    for subfolder in SUBFOLDERS:
        (folder / subfolder).mkdir(exist_ok=True)


def prune(folder: Path, findings: Findings) -> None:
    """Remove the images of earlier exports when a run has ended, and nothing else."""
    exports = [record[EXPORT] for record in findings.records if EXPORT in record]
    wanted = {folder / each["image"] for export in exports for each in (*export["samples"], *export["witnesses"])}
    wanted |= {folder / name for export in exports for name in export.get("inputs", ())}
    # A test that exported nothing may have had these files as its data.
    is_whole = all(EXPORT in record or record["verdict"] == "skipped" for record in findings.records)
    for subfolder in SUBFOLDERS if is_whole else ():
        for path in set((folder / subfolder).glob(f"*-{'[0-9a-f]' * 16}.*")) - wanted:
            if path.is_file() and path.name == _name(path.stem.rpartition("-")[0], path.read_bytes(), path.suffix):
                path.unlink()


def _is_our_manifest(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and content.get("written_by") == WRITER


def manifest(findings: Findings) -> str:
    results = [without_attachments(record) | record[EXPORT] for record in findings.records if EXPORT in record]
    head = {"format": FORMAT, "written_by": WRITER, "exit_status": findings.exit_status}
    return to_json(head | {"results": results}, indent=1) + "\n"
