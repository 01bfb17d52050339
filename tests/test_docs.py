"""The examples in the manual run."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import einfuse as ef
from tests.gpu.support import driver

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_examples(page):
    driver()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {})


def test_the_reference_has_every_public_name_and_its_parameters():
    reference = (ROOT / "docs/api.md").read_text()
    members = [name for name in dir(ef.Tensor) if not name.startswith("_")]
    assert [
        n for n in (*ef.__all__, *members) if not re.search(rf"`(ef\.|t\.)?{n}\b", reference)
    ] == []
    for name, listed in re.findall(r"`ef\.([\w.]+)\((.*?)\)`", reference):
        parameters = inspect.signature(attrgetter(name)(ef)).parameters
        assert [word.strip(" *").partition("=")[0] for word in listed.split(",") if word] == list(
            parameters
        )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for path, heading in re.findall(r"[a-zA-Z`]\]\(([^#)]*)#?(.*?)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
