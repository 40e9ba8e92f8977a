"""Sanitizing, which makes an image or a folder fit for an agent to work in.

It removes the git history after the task's commit, which holds the fix. It also stores the
activated environment, records the starting files, and installs the hook that loads the witness (the
part of the grader that records results from inside the test runner). The built-in back ends
sanitize an environment once and store it. On any other, each sandbox is sanitized as it opens.
"""

from collections.abc import Sequence
from pathlib import Path

from autocompact.environments.workspace import RECORD_BASE
from autocompact.errors import InfrastructureError, Unavailable
from autocompact.sandbox.base import Sandbox, shell
from autocompact.utils.hashing import digest

WITNESS_FOLDER = "/.witness"
# Python runs this .pth file at start-up. It does nothing outside the grader's sandbox.
WITNESS_HOOK = (
    f"import os, sys; os.path.isdir({WITNESS_FOLDER!r}) and sys.version_info > (3, 4) "
    f'and (sys.path.append({WITNESS_FOLDER!r}) or __import__("autocompact_witness"))\n'
)
_SCRIPT = Path(__file__).with_name("sanitize.sh").read_text() + RECORD_BASE
_SECONDS = 3600
SANITIZE_VERSION = digest(_SCRIPT, WITNESS_HOOK)


async def sanitize(sandbox: Sandbox, exports: Sequence[str] = (), add_hook: bool = True) -> None:
    """Sanitize the sandbox's files. `exports` are shell lines that complete the activation."""
    lines, hook = "\n".join(exports), WITNESS_HOOK if add_hook else ""
    opening = shell(t"exports={lines}\nwitness_hook={hook}\n")
    result = await sandbox.run(opening + _SCRIPT, _SECONDS, 2000)
    if result.exit_code > 128 or "No space left" in result.text:
        raise InfrastructureError(f"sanitizing was cut short: {result.text}")
    if result.exit_code:
        raise Unavailable(f"the environment cannot be set up: {result.text}")
