"""What a wheel holds. `make test-install` goes further, and installs it in clean environments."""

import tomllib

from tests.environments import ROOT


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "etl").rglob("*.py")}
    assert sorted(listed) == sorted(["etl.flows", *(".".join(folder.parts) for folder in folders)])
