"""What a new worker process runs first, in place of the user's script. It must import nothing large."""

import gc

from etl.imports import COLLECT_AFTER

gc.set_threshold(COLLECT_AFTER)
