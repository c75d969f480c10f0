"""One trial: break a build, check that no version is torn, build again, and compare with a build that never broke."""

import multiprocessing.connection
import random
import shutil
import traceback
import uuid
from contextlib import contextmanager
from typing import NamedTuple

import pytest

import etl
import tests.loopback  # noqa: F401
from etl.pipeline.budget import Budget
from etl.pipeline.build import run_build
from etl.pipeline.cluster.executor import LocalExecutor
from etl.pipeline.compact.command import run_compact
from etl.progress import Progress
from etl.report.inspect.verify import verify
from etl.spec.load import load_spec
from etl.storage.manifest import list_versions
from etl.storage.store import Store
from tests.pipeline import victims
from tests.pipeline.test_kills import Machines, kill
from tests.soak.faults import KILLS, STORE_FAULTS, Trigger
from tests.soak.workloads import WORKLOADS

CASES = [(name, later) for name, own in WORKLOADS.items() for later in (True, False) if later or own.has_first_builds]
# All else in a manifest must be the same, and it holds the checksum of every file.
_OF_THE_RUN = {
    "build": True,
    "created": True,
    "stage_seconds": True,
    "spec": {"output"},
    "snapshots": {"source": {"fetched"}},
}
_HANG_S = 300


class Trial(NamedTuple):
    seed: int
    workload: str
    is_later: bool
    fault: str

    @classmethod
    def of(cls, seed):
        """Consecutive seeds go through every fault in every case, since their numbers have no common factor."""
        faults = [*KILLS, *STORE_FAULTS]
        return cls(seed, *CASES[seed % len(CASES)], faults[seed % len(faults)])


class Steps(Progress):
    def __init__(self):
        self.begun = set()

    def begin(self, step, total, unit):
        self.begun.add(step)


def run_here(command, spec, progress=None):
    executor = LocalExecutor(Budget(2, 256 << 20))
    if command == "compact":
        return run_compact(Store(spec["output"]), None, executor, progress or Progress())
    return run_build(load_spec(spec), executor, progress)


def attempt(command, spec, scheduler=None):
    """None, or the error. Any but the product's own comes as its traceback."""
    try:
        getattr(etl, command)(spec, scheduler=scheduler) if scheduler else run_here(command, spec)
    except etl.EtlError as error:
        return error
    except Exception:
        return traceback.format_exc()
    return None


def _drive(pipe):
    while True:
        pipe.send(attempt(*pipe.recv()))


def _armed(trigger, target, *arguments):
    trigger.install(pytest.MonkeyPatch(), "worker" if target is victims.worker else "driver")
    target(*arguments)


class Cluster(Machines):
    """Its driver, like its workers, serves one trial after another until it is killed."""

    def __init__(self, folder):
        super().__init__(folder)
        self._context.set_forkserver_preload(["tests.pipeline.warm", "tests.soak.warm"])
        self.trigger, self._driver = Trigger(self._context), None

    def start(self, target, *arguments):
        return super().start(_armed, self.trigger, target, *arguments)

    def attempt(self, command, spec, *, kills_all):
        self.mend()
        if not (self._driver and self._driver.is_alive()):
            self._pipe, theirs = self._context.Pipe()
            self._driver = self.start(_drive, theirs)
        self._pipe.send((command, spec, self.address))
        watched = [self._driver, *self.workers * kills_all]
        ready = multiprocessing.connection.wait([self._pipe, *(own.sentinel for own in watched)], _HANG_S)
        if ready == [self._pipe]:
            try:
                return self._pipe.recv()
            except EOFError:
                pass
        kill(*watched, *[self.scheduler] * kills_all)
        assert ready, "the build hangs"
        return etl.EtlError("killed")


class Case:
    """A workload's source, the dataset before the build, and what a build without faults makes of them."""

    def __init__(self, folder, name, trigger):
        self.folder, self.workload, self._trigger, self._references = folder, WORKLOADS[name], trigger, {}
        folder.mkdir()
        for night in range(self.workload.earlier_builds):
            run_here("build", self.workload.add(folder, night) | {"output": str(folder / "out")})
        (folder / "out").rename(folder / "earlier")
        self._spec = self.workload.add(folder, self.workload.earlier_builds)

    def fresh(self, is_later, scheme=""):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        if is_later:
            shutil.copytree(self.folder / "earlier", self.folder / "out")
        return self._spec | {"output": f"{scheme}{self.folder / 'out'}"}

    def reference(self, is_later):
        """The versions, and how many operations on the store it took to make the last."""
        if is_later not in self._references:
            self._trigger.set(None)
            run_here(self.workload.command, self.fresh(is_later), steps := Steps())
            assert not is_later or steps.begun.issuperset(self.workload.steps), steps.begun
            operations = self._trigger.operations_over
            self._references[is_later] = self.whole_versions(), operations
        return self._references[is_later]

    def whole_versions(self):
        """The manifests of the last two versions, by number, having checked every byte that they name."""
        versions = list_versions(Store(self.folder / "out"))
        datasets = [etl.Dataset(self.folder / "out", version) for version in versions[-2:]]
        assert [problem for data in datasets for problem in verify(data).problems] == []
        return {data.version: data.manifest.model_dump(exclude=_OF_THE_RUN) for data in datasets}


@contextmanager
def soaking(folder):
    """Yields a function that runs a trial, and tells how the broken build ended."""
    cluster, cases = Cluster(folder / "scratch"), {}

    def run(trial):
        cluster.trigger.set(None)
        if trial.workload not in cases:
            cases[trial.workload] = Case(folder / uuid.uuid4().hex, trial.workload, cluster.trigger)
        return _run(trial, cases[trial.workload], cluster)

    try:
        with pytest.MonkeyPatch.context() as patch:
            cluster.trigger.install(patch, "soak")
            yield run
    finally:
        kill(*cluster.started)


def _run(trial, case, cluster):
    chance, trigger, command = random.Random(trial.seed), cluster.trigger, case.workload.command
    expected, operations = case.reference(trial.is_later)
    scheme = "atomic://" if trial.fault == "cut answer" or chance.random() < 0.5 else ""
    on_cluster = trial.fault in KILLS or chance.random() < 0.2
    # After the chosen operation there may be none that this fault can strike. Then an earlier one is chosen.
    while not trigger.has_struck:
        assert operations, "the fault never struck"
        spec, operations = case.fresh(trial.is_later, scheme), chance.randrange(operations)
        trigger.set(trial.fault, operations, chance.random() < 0.5)
        error = (
            cluster.attempt(command, spec, kills_all=trial.fault == "kill all")
            if on_cluster
            else attempt(command, spec)
        )
    trigger.set(None)
    assert not isinstance(error, str | etl.InputError), error
    assert not (error and trial.fault == "kill a worker"), error
    found, newest = case.whole_versions(), max(expected)
    assert error or newest in found, "the build succeeded, and published nothing"
    _assert_same({version: own for version, own in found.items() if version >= newest - 1}, expected)
    run_here(command, spec)
    again = case.whole_versions()
    assert list(again) == list(expected)
    _assert_same(again, expected)
    return "published, and failed" if error and newest in found else "failed" if error else "went on"


def _assert_same(found, expected):
    for version, manifest in found.items():
        differing = {
            key: (value, expected[version][key]) for key, value in manifest.items() if value != expected[version][key]
        }
        assert not differing, differing
