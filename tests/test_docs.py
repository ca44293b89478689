"""Every code sample in the README and the manual runs: a page's blocks in order, as one script."""

import re

import pytest

from tests.subprocesses import ROOT, run_python

SAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[] if page == "README.md" else pytest.mark.slow) for page in SAMPLES],
)
def test_samples_run(page, tmp_path):
    code = "\n".join(["import os, sys; os.chdir(sys.argv[1])", *SAMPLES[page], "print('end')"])
    done = run_python(code, tmp_path, env={"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "2"})
    assert done.stdout.endswith("end\n")
