"""The manual says what the code does."""

import re
import shlex
import shutil
import sysconfig
from pathlib import Path

import pytest
import typer

from etl.cli.main import app
from tests.docs import reference
from tests.docs.follow import blocks, follow
from tests.environments import ROOT

PAGES = sorted(str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
# Their code needs another environment or large data, and is left to `make test-trainers` and `make bench`.
APART = {f"docs/{name}.md" for name in ("performance", "trainers", "export", "nemo")}
# The guides whose folders a page goes on in.
AFTER = {
    "docs/audio.md": ["audio"],
    "docs/building.md": ["tables"],
    "docs/graphs.md": ["graphs"],
    "docs/guides/deployment.md": ["tables"],
    "docs/guides/training.md": ["tables"],
    "docs/report.md": ["tables"],
    "docs/serving.md": ["tables"],
    "docs/training.md": ["tables", "audio"],
    "docs/updates.md": ["tables"],
    "docs/versions.md": ["tables"],
}


def has_code(page):
    return any(own.language != "text" and not own.remark.startswith("not run") for own in blocks(ROOT / page))


def test_the_reference_is_what_the_code_gives():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, f"Run `make docs`, which writes {path.name} again."


def test_every_link_leads_to_a_page_and_a_heading():
    def prose(page):
        return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)

    def anchors(page):
        headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
        return {"", *(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    broken = []
    for page in (ROOT / name for name in PAGES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert (len(PAGES) > 10, broken) == (True, [])


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in (ROOT / "README.md").read_text()] == ["README.md"]


def test_every_command_flag_and_make_target_that_is_named_exists():
    commands = typer.main.get_command(app).commands
    flags = {name: {flag for own in command.params for flag in own.opts} for name, command in commands.items()}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    text = "\n".join((ROOT / page).read_text() for page in PAGES)
    used = re.findall(r"(?:^|`|&& )etl ([a-z]+)( [^`\n#&]*)?", text, re.M)
    named = {(name, word) for name, rest in used for word in shlex.split(re.sub(r"[][,]", " ", rest)) if word[0] == "-"}
    assert len(named) > 10
    assert {name for name, _ in used} <= set(flags)
    assert [(name, flag) for name, flag in named if flag not in flags[name] | {"--help"}] == []
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= set(targets)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with the examples, and a function that follows a page there, once. What a page installs stays in it."""
    folder, followed = tmp_path_factory.mktemp("desk"), {}
    shutil.copytree(ROOT / "docs" / "examples", folder / "docs" / "examples")
    (site := Path(sysconfig.get_path("purelib", vars={"base": folder / "prefix"}))).mkdir(parents=True)

    def once(page):
        for guide in AFTER.get(page, ()):
            once(f"docs/guides/{guide}.md")
        if page not in followed:
            followed[page] = follow(ROOT / page)
        return followed[page]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", f"{site}:{ROOT}")
        patch.setenv("PIP_PREFIX", str(folder / "prefix"))
        patch.setenv("PREFECT_HOME", str(folder / "prefect"))
        patch.setenv("PREFECT_UI_ENABLED", "false")
        yield once


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in APART and has_code(page)])
def test_a_page_works_word_for_word(desk, page):
    assert desk(page) > 0
