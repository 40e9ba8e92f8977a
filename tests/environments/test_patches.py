import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from images import GIT, IMAGE_TASK
from support import TASK, patch_of, sandboxes

from autocompact.tasks.patches import join_patch, split_patch
from autocompact.tools.built_in import bash

LISTING = (
    "find . -name .git -prune -o -type l -printf '%p %l\\n' -o -type f -perm -u+x -print "
    "-o -type f -exec sha256sum {} + | sort"
)


def paths(patch):
    return [change.path for change in split_patch(patch)]


async def test_line_ends_survive_and_what_set_up_made_is_left_out(backend):
    patch = await patch_of("sed -i s/2/3/ win.py; python -m pytest -q", IMAGE_TASK, backend)
    assert paths(patch) == ["win.py"]
    async with sandboxes(backend).open(IMAGE_TASK) as restored:
        await restored.apply(patch)
        assert (await restored.sandbox.run("cat win.py", 5, 100)).output == b"a=1\r\nb=3\r\n"


@pytest.mark.parametrize(
    "changes",
    [
        r"mv calc.py 'new ü.py'; printf '\0\377' > data; chmod +x data; ln -s win.py link",
        f"echo 1 > a; git config --global diff.noprefix true; git add -A; {GIT} commit -qm all",
        f"echo 1 > a; git checkout -qb other; {GIT} stash; rm -rf .git",
        "echo 1 > ignored.log; echo 2 >> build/x.py; echo '*' > .gitignore; echo 3 > b",
        f"git init in; echo 1 > in/a; git init b; cd b; touch c; git add c; {GIT} commit -m c",
        "rm -r tests settings; echo file > tests; mkdir settings; touch settings/a",
        "mv tests moved; ln -s moved tests",
        r"printf 'caf\351\n' >> calc.py; echo text >> win.py",
        "cp -p calc.py /tmp/old; sed s/-/+/ /tmp/old > calc.py; touch -r /tmp/old calc.py",
        "cp -a /testbed /copy; cd /; rm -rf /testbed; mv /copy /testbed; echo 1 > /testbed/a",
    ],
)
async def test_the_patch_holds_every_change_however_it_was_made(backend, changes):
    async with sandboxes(backend).open(IMAGE_TASK) as workspace:
        assert [await workspace.patch(), await workspace.patch()] == [b"", b""]
        assert "[exit code" not in await bash(workspace.sandbox, 10, changes)
        patch, before = await workspace.patch(), await bash(workspace.sandbox, 5, LISTING)
    # As text, so that a predictions file holds it whole.
    async with sandboxes(backend).open(IMAGE_TASK) as restored:
        await restored.apply(patch.decode().encode())
        assert await bash(restored.sandbox, 5, LISTING) == before
        assert await restored.patch() == patch


async def test_a_file_that_was_made_unreadable_is_still_in_the_patch(backend):
    locked = "mkdir d; echo 1 > d/a; echo 2 >> calc.py; chmod 0 d/a d calc.py"
    assert paths(await patch_of(locked, IMAGE_TASK, backend)) == ["calc.py", "d/a"]


CHANGES = [
    *("echo 1 >> calc.py", "sed -i y/-+/+-/ calc.py", "rm calc.py", "touch calc.py", "chmod +x *"),
    *("echo 2 > a", "echo 3 > a", "rm -r a", "mkdir a; echo 4 > a/b", "ln -sfn calc.py a"),
    *("mv a c", "mv c a", "chmod 0 a", "chmod 0 calc.py", r"printf '\351' > a", "true"),
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(CHANGES), min_size=6, max_size=12))
async def test_a_patch_does_not_depend_on_the_ones_taken_before(changes):
    async with sandboxes().open(TASK) as watched, sandboxes().open(TASK) as restored:
        for change in changes:
            await bash(watched.sandbox, 10, change)
            patch = await watched.patch()
        assert await restored.reset(patch)
        listings = [await bash(each.sandbox, 5, LISTING) for each in (watched, restored)]
        assert (listings[0], await restored.patch()) == (listings[1], patch)


async def test_a_large_build_does_not_crowd_out_the_fix(backend):
    build = "head -c 3M /dev/urandom > build/big.so; echo 1 >> calc.py; echo 2 > new.py"
    assert paths(await patch_of(build, IMAGE_TASK, backend)) == ["calc.py", "new.py"]


NAMES = st.text(st.sampled_from('ab "\\\n\té+-'), min_size=1, max_size=6)
TEXTS = st.sampled_from(["", "x\n", "diff --git a/x b/x\n", "-- a/x\n++ b/y\n", "\0", "new file "])


@settings(max_examples=40)
@given(files=st.dictionaries(NAMES, TEXTS, min_size=1, max_size=3))
def test_any_patch_of_git_s_splits_into_its_files(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        script = "git init -q; git add -A; git diff --cached --binary --no-renames"
        patch = subprocess.check_output(["bash", "-ec", script], cwd=folder)
    changes = split_patch(patch)
    assert {(change.old, change.new) for change in changes} == {(None, name) for name in files}
    assert join_patch(changes) == patch
