"""Every Python snippet of the manual and every example runs, and every link leads somewhere."""

import re
import runpy

import pytest

from testkit.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: The others are run by the tests of their subject.
EXAMPLES = ("demo", "batch_norm_block", "swiglu_halves", "custom_activation")


def with_snippets():
    for page in PAGES:
        if code := "".join(SNIPPET.findall(page.read_text())):
            marks = [pytest.mark.opencl] if "import pyopencl" in code else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(with_snippets()))
def test_the_snippets_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name):
    code = f"import runpy; runpy.run_path('examples/{name}.py', run_name='__main__')"
    done = python(f"import sys; sys.path.insert(0, 'examples'); {code}")
    assert done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
