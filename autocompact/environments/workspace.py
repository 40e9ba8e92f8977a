"""A task's repository in a sandbox, and the patch that holds the agent's changes to it."""

import io
import tarfile
from collections.abc import Mapping
from dataclasses import replace

from autocompact.errors import InfrastructureError
from autocompact.sandbox.base import BASELINE, REPOSITORY, Result, Sandbox
from autocompact.tasks.patches import split_patch

SECONDS = 600
PATCH_BYTES = 32 << 20
_SMALL_PATCH_BYTES = 256 << 10
_DISK_FULL = "No space left"
_CACHES = (
    ".git __pycache__ *.pyc *.egg-info .eggs .pytest_cache .hypothesis .mypy_cache .ruff_cache "
    ".tox .nox .coverage node_modules"
).split()

# The harness has a git directory of its own, so the agent may commit, reset or delete .git.
OUR_GIT = (
    f"export PATH=/usr/bin:/bin:$PATH LC_ALL=C HOME={BASELINE} XDG_CONFIG_HOME={BASELINE} "
    f"GIT_CONFIG_NOSYSTEM=1 GIT_DIR={BASELINE} GIT_WORK_TREE={REPOSITORY}; "
    f"unset LD_LIBRARY_PATH; cd {REPOSITORY} || exit;"
)
BASE = f'"$(<{BASELINE}/base)"'
DIFF = "diff-index --patch --binary --no-renames --no-ext-diff"
# Unlike `git add`, this also sees ignored files, and the files of nested repositories.
_FIND = f"find . \\( {' -o '.join(f'-name {name!r}' for name in _CACHES)} \\) -prune"
_UNLOCK = "-o ! -type l ! -readable -exec chmod u+rwX {} \\; -false"
_PRINT = "-o \\( -type f -o -type l \\) -printf '%P\\0'"
_INDEX = "git -c core.compression=1 update-index -z --add --remove --replace --stdin"
_LIST_FILES = f"{_FIND} {_UNLOCK} {_PRINT} | {_INDEX}"
# The diff reads changed files itself, so the index needs updating only if the names are others.
_NAMES = f"{BASELINE}/names"
_LIST_AGAIN = f"""{_FIND} {_PRINT} >{_NAMES}.new && {{ cmp -s {_NAMES}.new {_NAMES} ||
{{ {_INDEX} <{_NAMES}.new && mv {_NAMES}.new {_NAMES}; }}; }}"""
# Files keep their bytes, whatever the repository's own attributes ask for.
_ATTRIBUTES = f"echo '* -text -filter -ident -working-tree-encoding' >{BASELINE}/info/attributes"
RECORD_BASE = f"""{OUR_GIT}
mkdir -p {BASELINE}/{{refs,objects,info}} && echo 'ref: refs/heads/main' >{BASELINE}/HEAD &&
{_ATTRIBUTES} && : >>{BASELINE}/tracked && {_LIST_FILES} && exec git write-tree >{BASELINE}/base
"""
_ALL_BUT_IGNORED = f"""
changed() {{ git diff-index -z --name-only --no-renames {BASE} | sort -z; }}
ignored() {{ changed | comm -z -23 - {BASELINE}/tracked | git check-ignore -z --no-index --stdin; }}
changed | comm -z -23 - <(ignored) | xargs -0r """
# Prints 1 if no process runs but this shell, the attached one, and the subshell between them.
_IS_ALONE = "set -- /proc/[0-9]*; printf $(($# <= 3))"


class Workspace:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._skips_ignored = False
        self.is_still = False  # At the latest patch, no process ran that could change files since.

    async def patch(self) -> bytes | None:
        """None if the agent has made it unobtainable or too large."""
        result = await self._diff()
        if result.exit_code:  # It may have died with a background job that broke a limit.
            result = await self._diff()
        if len(result.output) > _SMALL_PATCH_BYTES and not self._skips_ignored:
            self._skips_ignored = True  # Most likely the products of a build.
            result = await self._diff()
        if result.exit_code:
            await self.check_disk()
        if result.exit_code or result.cut:
            return None
        if _is_text(result.output):
            return result.output
        # Predictions are JSON, so a file in another encoding goes in git's binary form.
        texts = split_patch(result.output)
        binaries = split_patch((await self._diff(as_binary=True)).output)
        if [change.path for change in texts] != [change.path for change in binaries]:
            return result.output
        pairs = zip(texts, binaries, strict=True)
        return b"".join(text.text if _is_text(text.text) else other.text for text, other in pairs)

    async def _diff(self, as_binary: bool = False) -> Result:
        start = _ALL_BUT_IGNORED if self._skips_ignored else "exec "
        diff = f"{start}git --literal-pathspecs {DIFF} {BASE} --"
        if as_binary:
            diff = f"echo '* -diff' >>{BASELINE}/info/attributes; ({diff}); {_ATTRIBUTES}"
        listing = _LIST_AGAIN if self.is_still else f": >{_NAMES}; {_LIST_FILES}"
        script = f"exec 2>/dev/null; {_IS_ALONE}; {OUR_GIT} {listing} || exit\n{diff}"
        result = await self.sandbox.run(script, SECONDS, PATCH_BYTES)
        self.is_still = result.output.startswith(b"1") and not result.exit_code
        return replace(result, output=result.output[1:])

    async def reset(self, patch: bytes) -> bool:
        """Makes `patch` the work tree's whole change. False if that fails."""
        if (found := await self.patch()) in (patch, None):
            return found is not None
        if found and (await self.apply(found, "--reverse")).exit_code:
            return False
        return not (patch and (await self.apply(patch)).exit_code)

    async def apply(self, patch: bytes, option: str = "") -> Result:
        return await self.git(f"exec git apply --whitespace=nowarn {option}", patch)

    async def git(self, script: str, stdin: bytes = b"", limit: int = 4096) -> Result:
        """Runs a script against the baseline. If it fails, its input is at fault and not we."""
        result = await self.sandbox.run(f"{OUR_GIT} {script}", SECONDS, limit, stdin)
        if result.exit_code > 128:
            result.expect("git")
        if result.exit_code:
            await self.check_disk()
        return result

    async def check_disk(self, output: str = _DISK_FULL) -> None:
        """A full disk fails commands through no fault of the agent's."""
        if _DISK_FULL not in output:
            return
        probe = await self.sandbox.run("printf %4194304s '' >/.probe; rm /.probe", SECONDS, 4096)
        if _DISK_FULL in probe.text:
            raise InfrastructureError("the sandbox's disk is full")

    async def write(self, files: Mapping[str, bytes], then: str = "") -> None:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path, content in files.items():
                member = tarfile.TarInfo(path.lstrip("/"))
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        script = f"tar -xmf - -C / --no-same-owner || exit\n{then}"
        (await self.sandbox.run(script, SECONDS, 4096, buffer.getvalue())).expect("writing files")


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
