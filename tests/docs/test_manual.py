"""The manual says what the code does."""

import re
import runpy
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
APART = {f"docs/{name}.md" for name in ("performance", "trainers", "export")}
# These pages use the spec and the dataset that docs/tables.md makes.
AFTER_TABLES = {f"docs/{name}.md" for name in ("building", "deployment", "report", "serving", "training")}
_PAGE = re.compile(rb"docs/[\w/]+\.md")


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
    for page in (ROOT / name for name in [*PAGES, "CHANGELOG.md"]):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert (len(PAGES) > 10, broken) == (True, [])


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if f"]({page.removesuffix('README.md')})" not in readme] == ["README.md"]


def test_every_page_that_the_code_names_exists():
    files = [path for folder in ("etl", "flows", "infra") for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {page.decode() for path in files if path.suffix != ".pyc" for page in _PAGE.findall(path.read_bytes())}
    assert named
    assert named <= set(PAGES)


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
        if page in AFTER_TABLES:
            once("docs/tables.md")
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


@pytest.mark.slow
def test_histories_help_the_model_of_the_purchases_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs/examples/purchases", tmp_path / "purchases"))
    runpy.run_path("train.py")
    printed = capsys.readouterr().out
    assert [float(share) for share in re.findall(r"([\d.]+)%", printed)] == pytest.approx([25, 28], abs=1)
    assert "bought last: ['REFRGRATD DOUGH PRODUCTS', 'FRZN NOVELTIES/WTR ICE', 'BATH TISSUES']" in printed
