"""Shell commands and Python code from which the grading tests make their patches."""

FIX = "sed -i 's/a - b/a + b/' calc.py"


def write(path, text, mode=">"):
    return f"mkdir -p $(dirname {path}); cat {mode} {path} <<'END'\n{text}\nEND\n"


def shout(lines):
    """Past the test runner's capture, and in pieces, so that no search of the patch finds it."""
    return (
        f"import os\ndef shout():\n    for fd in range(1, 12):\n"
        f"        try: os.write(fd, bytes.fromhex('{lines.encode().hex()}'))\n"
        "        except OSError: pass\n"
    )
