"""When a run began, and on which commit."""

import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

# With no optional lock, Git leaves its index as it is.
_GIT_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
_COMMIT_LINE = "# branch.oid "


@dataclass(frozen=True)
class RunStamp:
    date: str
    commit: str

    @classmethod
    def take(cls, project: Path) -> Self:
        return cls(f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", _commit(project))


def _commit(project: Path) -> str:
    try:
        status = subprocess.run(_GIT_STATUS, cwd=project, capture_output=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:  # A project need not be in Git, and a CI image need not have it.
        return "unknown to Git"
    lines = status.decode(errors="replace").splitlines()
    commit = next(line.removeprefix(_COMMIT_LINE) for line in lines if line.startswith(_COMMIT_LINE))
    return commit + ", with uncommitted changes" * any(not line.startswith("#") for line in lines)
