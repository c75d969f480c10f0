"""The main module of a new worker process, in place of the user's script. Import nothing large here."""

import gc

from etl.imports import COLLECT_AFTER

gc.set_threshold(COLLECT_AFTER)
