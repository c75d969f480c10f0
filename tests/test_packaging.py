"""What a wheel holds. `make test-install` goes further, and installs it in clean environments."""

import re
import tomllib

from tests.environments import ROOT


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "etl").rglob("*.py")}
    assert sorted(listed) == sorted(["etl.flows", *(".".join(folder.parts) for folder in folders)])


def test_every_link_in_the_docs_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    pages, broken = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert (len(pages) > 10, broken) == (True, [])
