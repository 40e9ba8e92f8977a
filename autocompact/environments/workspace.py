"""A task's repository in a sandbox, and the patch that holds the agent's changes to it."""

import io
import re
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autocompact.environments.bulk import IGNORED_BYTES, Changed, bulk
from autocompact.errors import DiskFull
from autocompact.sandbox.base import BASELINE, REPOSITORY, SPOOL, Result, Sandbox
from autocompact.tasks.patches import split_patch

SECONDS = 600
PATCH_BYTES = 32 << 20
_LISTING_BYTES = 128 << 20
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
_UNLOCK = f"{_FIND} -o ! -type l ! -readable -exec chmod u+rwX {{}} \\;"
_LIST_FILES = f"{_FIND} -o \\( -type f -o -type l \\) -printf '%P\\0'"
_FILES = f"{BASELINE}/files"
# Files keep their bytes, whatever the repository's own attributes ask for.
_ATTRIBUTES = f"echo '* -text -filter -ident -working-tree-encoding' >{BASELINE}/info/attributes"
RECORD_BASE = f"""{OUR_GIT}
mkdir -p {BASELINE}/{{refs,objects,info}} && echo 'ref: refs/heads/main' >{BASELINE}/HEAD &&
{_ATTRIBUTES} && : >>{BASELINE}/tracked && {_LIST_FILES} >{_FILES} &&
git -c core.compression=1 update-index -z --add --stdin <{_FILES} &&
exec git write-tree >{BASELINE}/base
"""
# Making a patch stores no file's content, and keeps its scratch files in the spool. So it takes no
# disk space from the agent, and works when the agent has filled the disk.
_WORK = f"{SPOOL}/.patch"  # The prefix of the scratch files' names.
# An index that was stored in an image has stale file times, so it is refreshed once. The index of
# inline files has just been made, and needs no refresh.
_REFRESH = f"""
export GIT_INDEX_FILE={BASELINE}/index
if [ -s {BASELINE}/tracked ]; then
  GIT_INDEX_FILE={_WORK}.start
  [ -e {_WORK}.start ] ||
    {{ cp -p {BASELINE}/index {_WORK}.start && git update-index -q --refresh; }}
fi >/dev/null
{_LIST_FILES} >{_WORK}.found || exit
"""
# The new files enter a copy of the index as empty ones, so git reads them from the work tree.
# The file `out` lists what to leave out.
_ADD_NEW = f"""
new_bytes=0
if [ -s {_WORK}.out ] || ! cmp -s {_WORK}.found {_FILES}; then
  cp -p "$GIT_INDEX_FILE" {_WORK}.index || exit
  GIT_INDEX_FILE={_WORK}.index
  [ -s {_WORK}.old ] || sort -z {_FILES} >{_WORK}.old
  sort -z {_WORK}.found | comm -z -23 - {_WORK}.old | comm -z -23 - {_WORK}.out >{_WORK}.new &&
    sed -z 's/^/100644 e69de29bb2d1d6434b8b29ae775ad8c2e48c5391\\t/' {_WORK}.new |
    git update-index -z --replace --index-info || exit
  read -r new_bytes _ < <(du --bytes --total --files0-from={_WORK}.new | tail -n 1)
  [ ! -s {_WORK}.out ] || git ls-files -z | comm -z -12 - {_WORK}.out |
    git update-index -z --assume-unchanged --stdin || exit
fi
"""
# This prints the changed names, their sizes, the sizes at the start, and the ignored names.
_DESCRIBE = f"""
git diff-index -z --name-only --no-renames {BASE} | sort -z >{_WORK}.changed || exit
cat {_WORK}.changed; printf '/\\0'
xargs -0r stat --printf '%s\\t%n\\0' -- <{_WORK}.changed; printf '/\\0'
git ls-tree -r -l -z {BASE}; printf '/\\0'
comm -z -23 {_WORK}.changed {BASELINE}/tracked | git check-ignore -z --no-index --stdin; true
"""
# This prints 1 if no process runs but this shell, the attached one, and the subshell between them.
_IS_ALONE = "set -- /proc/[0-9]*; printf $(($# <= 3))"


class Workspace:
    """A task's repository in an open sandbox. It reads and applies patches, and writes files.

    `shares_disk` says that something other than this sandbox can fill its disk. `counts_processes`
    says that the back end's own processes can be told from the agent's.
    """

    def __init__(
        self, sandbox: Sandbox, shares_disk: bool = False, counts_processes: bool = True
    ) -> None:
        self.sandbox, self._shares_disk = sandbox, shares_disk
        self._counts_processes = counts_processes
        # True if no background process ran at the latest patch, so no file can change by itself.
        self.is_still = False
        self.left_out: list[str] = []  # The changed files that the latest patch does not hold.

    async def patch(self) -> bytes | None:
        """Return the changes to the repository, or None if the agent has made it unreadable."""
        if (patch := await self._patch()) is None:
            # The agent may have locked a file, or a background job may have broken a limit.
            await self.sandbox.run(f"{OUR_GIT} rm -rf {_WORK}.*; {_UNLOCK}", SECONDS, 4096)
            patch = await self._patch()
        return patch

    async def _patch(self) -> bytes | None:
        left_out: list[bytes] = []
        result = await self._diff(left_out, IGNORED_BYTES)
        if result.cut and (changed := await self._changed_files()):
            for also_old in (False, True):
                if result.cut:
                    result = await self._diff(left_out := bulk(changed, also_old), PATCH_BYTES)
        self.left_out = [path.decode(errors="replace") for path in left_out]
        if result.cut:
            return None
        if _is_text(result.output):
            return result.output
        # Predictions are JSON, so a file in another encoding goes in git's binary form.
        texts = split_patch(result.output)
        binaries = split_patch((await self._diff(left_out, PATCH_BYTES, as_binary=True)).output)
        if [change.path for change in texts] != [change.path for change in binaries]:
            return result.output
        pairs = zip(texts, binaries, strict=True)
        return b"".join(text.text if _is_text(text.text) else other.text for text, other in pairs)

    async def _diff(self, left_out: Sequence[bytes], most: int, as_binary: bool = False) -> Result:
        """Diff the work tree. The result is `cut` if it exceeds `most` bytes, or if git failed."""
        diff = f"((new_bytes <= {most})) && exec git {DIFF} {BASE}"
        if as_binary:
            diff = f"echo '* -diff' >>{BASELINE}/info/attributes; ({diff}); {_ATTRIBUTES}"
        result = await self._look(diff, left_out, most + 2)
        return replace(result, cut=result.cut or result.exit_code != 0)

    async def _changed_files(self) -> list[Changed]:
        """Return the changed files with their sizes, or none if they cannot be listed."""
        result = await self._look(_DESCRIBE, [], _LISTING_BYTES)
        if result.exit_code or result.cut:
            return []
        names, now, before, ignored = result.output.split(b"/\0")
        sizes, old = (
            {path: int(size) for size, path in re.findall(rb"(\d+)\t([^\0]*)\0", listing)}
            for listing in (now, before)
        )
        hidden = set(ignored.split(b"\0"))
        return [
            Changed(
                path, max(sizes.get(path, 0), old.get(path, 0)), path not in old, path in hidden
            )
            for path in names.split(b"\0")[:-1]
        ]

    async def _look(self, command: str, left_out: Sequence[bytes], limit: int) -> Result:
        """Run the command with an index that lists the files as they are now."""
        store = f"{'cat' if left_out else ':'} >{_WORK}.out"
        opening = f"exec 2>/dev/null; set -o pipefail; {_IS_ALONE}; {OUR_GIT}"
        names = b"".join(path + b"\0" for path in sorted(left_out))
        script = f"{opening}{_REFRESH}{store}{_ADD_NEW}{command}"
        result = await self.sandbox.run(script, SECONDS, limit, names)
        is_alone = self._counts_processes and result.output.startswith(b"1")
        self.is_still = is_alone and not result.exit_code
        return replace(result, output=result.output[1:])

    async def reset(self, patch: bytes) -> bool:
        """Make `patch` the work tree's only change, and return whether that worked."""
        if (found := await self.patch()) in (patch, None):
            return found is not None
        if found and (await self.apply(found, "--reverse")).exit_code:
            return False
        return not (patch and (await self.apply(patch)).exit_code)

    async def apply(self, patch: bytes, option: str = "") -> Result:
        """Apply a patch to the work tree with `git apply`."""
        return await self.git(f"exec git apply --whitespace=nowarn {option}", patch)

    async def git(self, script: str, stdin: bytes = b"", limit: int = 4096) -> Result:
        """Run a script with the harness's own git directory.

        A failure that is returned is the fault of the input. A killed script or a full disk raises.
        """
        result = await self.sandbox.run(f"{OUR_GIT} {script}", SECONDS, limit, stdin)
        if result.exit_code > 128:
            result.expect("git")
        if result.exit_code:
            await self.check_disk()
        return result

    async def check_disk(self, output: str = _DISK_FULL) -> None:
        """Raise `DiskFull` if the output speaks of a full disk, and a shared disk is indeed full.

        Commands then fail through no fault of the agent's.
        """
        if not self._shares_disk or _DISK_FULL not in output:
            return
        probe = await self.sandbox.run("printf %4194304s '' >/.probe; rm /.probe", SECONDS, 4096)
        if _DISK_FULL in probe.text:
            raise DiskFull("the sandbox's disk is full")

    async def check_room(self, wanted: int) -> None:
        """Raise `SandboxLost` unless the sandbox answers and a shared disk has `wanted` bytes."""
        result = await self.sandbox.run("df --output=avail -B1 /", SECONDS, 4096)
        free = result.text.split()[-1:]
        if self._shares_disk and not result.exit_code and int(free[0]) < wanted:
            raise DiskFull("the sandbox's disk is nearly full")

    async def write(self, files: Mapping[str, bytes], then: str = "") -> None:
        """Write files at their absolute paths, and run the script `then` in the same command."""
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
