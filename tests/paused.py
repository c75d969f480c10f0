"""A build that waits before each of its stages, for tests of what happens meanwhile."""

import queue
from concurrent.futures import ThreadPoolExecutor

import etl
from etl.pipeline.build import run_build
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor


class PausedBuild:
    """It runs `stages` stages at once. Leaving the `with` block ends it as bad input would."""

    def __init__(self, spec, stages, **options):
        self._orders, self._waiting, pool = queue.Queue(), queue.Queue(), ThreadPoolExecutor(1)
        self._outcome = pool.submit(run_build, load_spec(spec), PicklingExecutor(), run_stage=self._wait, **options)
        self._outcome.add_done_callback(self._waiting.put)
        pool.shutdown(wait=False)
        self._waiting.get()
        self.advance(stages)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.fail(etl.InputError("abandoned"))

    def advance(self, stages):
        """The build's result, or None if it has more to do."""
        for _ in range(stages):
            self._orders.put(None)
            if self._waiting.get() is self._outcome:
                return self._outcome.result()
        return None

    def fail(self, error):
        self._orders.put(error)
        self._outcome.exception()

    def _wait(self, name, stage):
        self._waiting.put(name)
        if error := self._orders.get(timeout=600):
            raise error
        return stage()
