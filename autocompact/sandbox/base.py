"""The interface that every sandbox back end has."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

REPOSITORY = "/testbed"
BASELINE = "/.baseline"  # A git directory of the harness's own, apart from the agent's.


@dataclass(frozen=True)
class Environment:
    """What a sandbox holds beside the system's programs."""

    tree: Path | None = None  # A git work tree to start from. Changes never reach it.
    read_only: tuple[Path, ...] = ()  # Folders that appear at their own paths.
    links: dict[str, str] = field(default_factory=dict)  # Symbolic links, by their path.
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    output: bytes  # Standard output and standard error, merged.
    exit_code: int
    timed_out: bool = False
    cut: bool = False  # The middle of the output was left out.


class Sandbox(Protocol):
    async def run(self, command: str, timeout: float, limit: int, stdin: bytes = b"") -> Result:
        """Run a command in a fresh shell in the repository, keeping `limit` bytes of output.

        Only a failure of the sandbox itself raises, as an InfrastructureError.
        """
