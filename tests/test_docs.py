"""The manual's links lead somewhere, and the code that it cites exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
PATH = r"[\w/]+\.(?:py|sh|h|js)|(?:\w+/)+"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name if name else page).resolve(), anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def cited(page, pattern):
    return set(re.findall(f"`({pattern})`", prose(page)))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.is_file() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert {page.resolve() for page in DOCS.glob("*.md")} <= {file for file, _ in links(README)}


@each_page
def test_cited_files_exist(page):
    bases = (ROOT, ROOT / "src" / "rimuru")
    paths = cited(page, PATH) - {"rimuru/"}  # a folder of the user's cache
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


def test_the_guide_to_extending_names_what_the_code_has():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.h"), *ROOT.glob("tests/**/*.py")]
    code = "\n".join(file.read_text() for file in files)
    assert cited(DOCS / "extending.md", r"\w+") <= set(re.findall(r"\w+", code))
