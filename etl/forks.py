"""Polars waits for ever in a process that was forked after its threads had started. There a helper runs it."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from etl.errors import EtlError

T = TypeVar("T")


class _State:
    def __init__(self, *, polars_hangs: bool) -> None:
        self.polars_hangs = self.hangs_in_child = polars_hangs
        self.helper: Any = None
        self.lock = threading.Lock()


_state = _State(polars_hangs=False)


def polars_hangs() -> bool:
    return _state.polars_hangs


def in_helper(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a fresh process, which is started on first use and ends with this one."""
    import subprocess

    request = pickle.dumps((function, arguments))
    with _state.lock:
        if _state.helper is None or _state.helper.poll() is not None:
            command = [sys.executable, "-c", f"import {__name__} as forks; forks.serve()"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            _state.helper = subprocess.Popen(command, stdin=-1, stdout=-1, env=environment, start_new_session=True)
        helper, _state.helper = _state.helper, None
        try:
            helper.stdin.write(request)
            helper.stdin.flush()
            result, error = pickle.load(helper.stdout)
            _state.helper = helper
        except (OSError, EOFError, pickle.UnpicklingError):
            raise EtlError("The process that computes rules for this forked one has died. Call again.") from None
        finally:
            # After an interruption, its answer would be taken for that of the next call.
            if _state.helper is None:
                helper.kill()
    if error:
        raise error
    return result


def serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer: tuple[Any, Exception | None] = function(*arguments), None
            except Exception as error:
                answer = None, error
            answers.write(pickle.dumps(answer))
            answers.flush()


def _before_fork() -> None:
    if "polars" in sys.modules and not _state.hangs_in_child:
        # Only Linux tells the threads' names. Elsewhere they are assumed to have started.
        try:
            names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
            _state.hangs_in_child = any(name.startswith("polars") for name in names)
        except OSError:
            _state.hangs_in_child = True


def _in_child() -> None:
    _state.__init__(polars_hangs=_state.hangs_in_child)  # type: ignore[misc]


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
