"""Every Python snippet of the manual and every example runs, and every link leads somewhere."""

import re
import runpy

import pytest

from testkit.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: As in "has not run on a real GPU" and "no stage has been timed on a GPU".
NOT_ON_A_GPU = re.compile(
    r"\b(no|not|none|nothing|never)\b.*\b(run|taken|timed|measured|checked) on "
    r"(a GPU|a real GPU|hardware)",
    re.IGNORECASE,
)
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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchor of each heading, as GitHub makes it."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_says_at_most_once_that_nothing_has_run_on_a_gpu(page):
    sentences = re.split(r"(?<=\.)\W* ", " ".join(prose(page).split()))
    caveats = [sentence for sentence in sentences if NOT_ON_A_GPU.search(sentence)]
    assert len(caveats) <= 1, caveats
