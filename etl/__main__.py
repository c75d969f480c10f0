"""The `etl` command, and `python -m etl`."""

import gc
import sys
from contextlib import nullcontext

from etl.imports import COLLECT_AFTER
from etl.pipeline.cluster.processes import forked_server


def main() -> None:
    gc.set_threshold(COLLECT_AFTER)
    try:
        with forked_server() if _is_build_command() else nullcontext():
            from etl.cli.main import main as run

            run()
    except KeyboardInterrupt:  # while importing
        sys.exit("Interrupted.")
    finally:
        # Otherwise the garbage collector goes through every library once more on the way out.
        gc.freeze()


def _is_build_command() -> bool:
    """Whether this process was started as `etl build`. Another program that calls `main` must not be run again."""
    program, *arguments = sys.orig_argv[-len(sys.argv) :]
    return program.rpartition("/")[2] == "etl" and arguments == sys.argv[1:] and arguments[:1] == ["build"]


if __name__ == "__main__":
    main()
