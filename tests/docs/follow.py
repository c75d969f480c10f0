"""Do what a page of the manual says, as its reader would: `python follow.py PAGE...`, in the folder to work in.

A block whose first line is `# NAME.EXT` is saved under that name. Other Python and shell blocks are run, and other YAML
is checked as part of a spec. A comment above a block changes that:

    <!-- output -->                the block before printed each of these lines
    <!-- until: TEXT; port N -->   it is left running, once it has printed the text and listens on the port, if any
    <!-- not run: REASON -->
"""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

from etl.spec.load import load_spec

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
_SPEC = {"source": "raw", "output": "out", "features": {"x": {"type": "copy", "column": "x"}}}
_PATIENCE_S = 900


class Block(NamedTuple):
    remark: str
    language: str
    code: str


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(Path(page).read_text("utf-8"))]


def follow(page):
    """Returns how many blocks it acted on. Servers get free ports in place of the page's."""
    ports = {port: _free_port() for port in ("4200", "8786", "8787")}
    names, printed, done = {"__name__": "__main__"}, "", 0
    with ExitStack() as running:
        for block in blocks(page):
            remark, language, code = (
                re.sub(rf"\b({'|'.join(ports)})\b", lambda own: ports[own[0]], part) for part in block
            )
            if remark == "output":
                absent = [line for line in code.splitlines() if line not in printed]
                assert not absent, f"{page} shows {absent}, and the output was:\n{printed}"
            elif remark.startswith("not run: ") or language == "text":
                continue
            elif named := re.match(r"# ([\w/-]+\.\w+)\n", code):
                Path(named[1]).parent.mkdir(exist_ok=True)
                Path(named[1]).write_text(code, "utf-8")
            elif language == "yaml":
                load_spec(_SPEC | YAML(typ="safe").load(re.sub(r"\$\{(\w+)}", r"${\1:-value}", code)))
            elif language == "python":
                with redirect_stdout(io.StringIO()) as output:
                    exec(compile(code, str(page), "exec"), names)
                printed = output.getvalue()
            elif language == "sh":
                printed = running.enter_context(_shell(code, remark.removeprefix("until: ")))
            else:
                raise AssertionError(f"{page}: nothing runs a block of `{language}`.")
            done += 1
    return done


@contextmanager
def _shell(code, until):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    text, _, port = until.partition("; port ")
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(["bash", "-ec", code], env=environment, process_group=0, **streams) as process:

            def printed():
                return Path(log.name).read_text("utf-8")

            try:
                deadline = time.monotonic() + _PATIENCE_S
                while process.poll() is None and not (text and text in printed() and _listens(port)):
                    assert time.monotonic() < deadline, f"{code}did not end:\n{printed()}"
                    time.sleep(0.1)
                assert process.poll() == (None if text else 0), f"{code}ended with {process.poll()}:\n{printed()}"
                yield printed()
            finally:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)


def _listens(port):
    with socket.socket() as probe:
        return not port or probe.connect_ex(("127.0.0.1", int(port))) == 0


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"{name}: {follow(name)} blocks", flush=True)
