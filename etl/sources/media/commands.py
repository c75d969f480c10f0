"""The shell commands by which Kaldi and Lhotse name a clip. Those that only decode one file are read. None is run."""

import posixpath
import re
import shlex
from typing import NamedTuple

REMEDY = "commands are never run, and only plain `flac` and `sph2pipe` are understood. Name the file itself"

# By program: all the options with which it still writes a file's own samples, each followed by a space.
_OPTIONS = {
    "flac": re.compile(r"(-[cdsfF]+ |--(stdout|decode|(totally-)?silent|force|decode-through-errors) |-o - )*"),
    "sph2pipe": re.compile(r"(-f ?(wav|rif|sph|au|aif|mac) |-p |-c ?(?P<channel>[12]) )*"),
}
_TAKES_VALUE = {"flac": ("-o",), "sph2pipe": ("-f", "-c")}
_QUOTED = re.compile(r"'[^']*'|\"[^\"$`]*\"|\\.")
_SHELL = re.compile(r"[|&;<>()$`*?\[{]")


class Decoded(NamedTuple):
    path: str
    side: str | None
    """`A` or `B`, if the command takes one channel."""


def decoded_file(command: str) -> Decoded | None:
    """What a command decodes. None if it does anything else, or needs a shell to say."""
    program, *rest = command.strip().removesuffix("|").split(maxsplit=1) or [""]
    # The program's folder may be a variable, since it is never looked for.
    name, arguments = posixpath.basename(program.strip("'\"")), "".join(rest)
    if name not in _OPTIONS or re.search(r"[|&;]", program) or _SHELL.search(_QUOTED.sub("", arguments)):
        return None
    try:
        words = shlex.split(arguments)
    except ValueError:
        return None
    options, paths = "", []
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("-") or before in _TAKES_VALUE[name]:
            options += f"{word} "
        else:
            paths.append(word)
    if len(paths) != 1 or not (match := _OPTIONS[name].fullmatch(options)):
        return None
    if name == "flac" and not re.search(r"(^| )-(\w*d|-decode )", options):
        return None
    return Decoded(paths[0], {"1": "A", "2": "B"}.get(match.groupdict().get("channel") or ""))
