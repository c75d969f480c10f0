"""Whatever a release let people write, every later one accepts."""

import re

import pytest

from tests.frozen.reading import RELEASES
from tests.frozen.surface import REQUIRED, arguments, surface


def breaks(before, now):
    lost = {line for line in before - now if not line.endswith(REQUIRED)}
    # The function, class, command or block of options that demands it.
    owners = {line: re.sub(r"(\(\w+\)|\.\w+| \S+)" + REQUIRED, "", line) for line in now - before if REQUIRED in line}
    return sorted(lost | {line for line, owner in owners.items() if owner in before})


@pytest.mark.parametrize("release", RELEASES[:1], ids=lambda path: path.name)
def test_the_public_api_has_not_shrunk(release):
    before = set((release / "api.txt").read_text().splitlines())
    assert {"etl.build(memory)", "$ etl build --memory", 'feature:number.scale takes "robust"'} < before
    assert breaks(before, surface()) == []


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a, b=2: None, ["f(b) defaults to 1"]),
        (lambda a, *, b=1: None, ["f(b) is at place 1"]),
        (lambda a, b=1, *, c: None, ["f(c) is required"]),
        (lambda a: None, ["f(b)", "f(b) defaults to 1", "f(b) is at place 1"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_found(changed, found):
    assert breaks({"f", *arguments("f", lambda a, b=1: None)}, {"f", *arguments("f", changed)}) == found
