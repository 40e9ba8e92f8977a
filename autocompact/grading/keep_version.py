"""Keeps a project's version through an offline reinstall. It runs on the task's own Python.

Without its build requirements, such as setuptools_scm, setuptools gives a project version 0.0.0. So
the test script runs this file with `save` before the reinstall, and with `restore` after it.
"""

import glob
import json
import os
import re
import sys

STORE = "/.witness/versions.json"
UNKNOWN = "0.0.0"


def main(action: str) -> None:
    """Save the packages' versions. With "restore", also put back those that became 0.0.0."""
    known = {}
    if action == "restore":
        with open(STORE) as store:
            known = json.load(store)
    for folder in ["/testbed", "/testbed/src", *sys.path]:
        for path in glob.glob(folder + "/*-info/METADATA") + glob.glob(folder + "/*-info/PKG-INFO"):
            with open(path, encoding="latin-1") as file:
                text = file.read()
            fields = dict(reversed(re.findall(r"(?m)^(Name|Version): (.*)$", text)))
            name = re.sub(r"[-_.]+", "-", fields.get("Name", "").lower())
            if fields.get("Version") != UNKNOWN:
                known.setdefault(name, fields.get("Version"))
            elif action == "restore" and known.get(name):
                with open(path, "w", encoding="latin-1") as file:
                    file.write(text.replace("Version: " + UNKNOWN, "Version: " + known[name], 1))
                parent, info = os.path.split(os.path.dirname(path))
                renamed = info.replace(UNKNOWN, known[name])
                os.rename(os.path.join(parent, info), os.path.join(parent, renamed))
    with open(STORE, "w") as store:
        json.dump(known, store)


if __name__ == "__main__":
    main(sys.argv[1])
