"""Runs code in a fresh interpreter, for tests of exit, environment and process-wide settings."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(code, *args, env=None, timeout=120, check=True):
    """Returns the CompletedProcess of `code`, run from the checkout with `env` added."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stderr
    return done
