"""The `etl` command, and `python -m etl`."""

import gc

from etl.imports import COLLECT_AFTER


def main() -> None:
    gc.set_threshold(COLLECT_AFTER)
    from etl.cli.main import main as run

    try:
        run()
    finally:
        # Otherwise the garbage collector goes through every library once more on the way out.
        gc.freeze()


if __name__ == "__main__":
    main()
