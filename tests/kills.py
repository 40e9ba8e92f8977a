"""Kills a job at a chosen moment, and reads what it had written."""

import subprocess
import time

from autocompact.records.folder import journal_paths


def kill_when(command, ready):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        try:
            while not ready():
                assert job.poll() is None, "the job ended before it could be killed"
                time.sleep(0.01)
        finally:
            job.kill()


def whole_lines(run):
    return {path: path.read_bytes().rpartition(b"\n")[0] for path in journal_paths(run)}
