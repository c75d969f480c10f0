"""An executor that runs its tasks in this process, and a store that acts as a bucket, for tests that patch them."""

from functools import partial

import cloudpickle
import fsspec
from fsspec.implementations.local import LocalFileSystem

from etl.pipeline.budget import Budget
from etl.pipeline.build import run_build
from etl.pipeline.cluster.executor import LocalExecutor
from etl.spec.load import load_spec


class PicklingExecutor(LocalExecutor):
    """Pickles each task and its result, as Dask would. By default it retries nothing, so an injected error shows."""

    def __init__(self, workers=2, task_bytes=256 << 20, retries=0):
        super().__init__(Budget(workers, task_bytes), retries)

    def run(self, step, tasks, progress, weights=None, unit="tasks"):
        return super().run(step, [partial(_run_pickled, task) for task in tasks], progress, weights, unit)


def _run_pickled(task):
    result = cloudpickle.loads(cloudpickle.dumps(task))()
    return cloudpickle.loads(cloudpickle.dumps(result))


def build_inline(spec, **options):
    return run_build(load_spec(spec), PicklingExecutor(), **options)


class Bucket(LocalFileSystem):
    """`bucket:///folder` is a folder that a build does not know to be local."""

    protocol = "bucket"

    def __init__(self, **options):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("bucket://"))

    def pipe_file(self, path, value, mode="overwrite", **options):
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)


fsspec.register_implementation("bucket", Bucket, clobber=True)
