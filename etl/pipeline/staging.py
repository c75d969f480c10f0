"""A build's place in the staging area: setting it up, and what is left there when the build ends."""

from contextlib import suppress
from functools import partial

from etl.features.state import FeatureState
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.preflight import reaches_output, reaches_source
from etl.pipeline.commit import LIBRARIES
from etl.pipeline.context import BuildContext, pending_store, staging_store
from etl.pipeline.output import absent_folders
from etl.pipeline.plan.plan import Plan
from etl.shuffle.runs import STAGING_FORMAT
from etl.storage.heartbeat import STAGING, Beat, Heartbeat, all_beats, remove_beat
from etl.storage.records import put, schema_to_text
from etl.storage.store import Store
from etl.version import REVISION


class StagingArea:
    """Its folder is named after all that a unit's rows depend on but the unit, so a rerun comes to the same one."""

    def __init__(self, plan: Plan, limit: int | None) -> None:
        assert plan.binding is not None
        self._plan, self._binding = plan, plan.binding
        self.store = Store(plan.spec.output, plan.spec.storage_options)
        schemas = [self._binding.schema, *(encoder.inputs for encoder in self._binding.encoders)]
        parent = plan.previous.manifest.version if plan.previous else 0
        code = LIBRARIES, STAGING_FORMAT
        self.folder = checkpoints.digest(plan.recipe, [*map(schema_to_text, schemas)], plan.splits, parent, limit, code)
        self._staging = staging_store(plan.spec, self.folder)
        self._new_folders = absent_folders(self.store)
        self._heartbeat: Heartbeat | None = None

    def announce(self, build: str, first_version: int | None) -> None:
        """Followers and `etl clean` learn of the build from this. Only a streaming one has a `first_version`."""
        self._heartbeat = Heartbeat(self.store, Beat(build=build, staging=self.folder, first_version=first_version))

    def start_job(self, attempt: str, executor: Executor) -> BuildContext:
        plan, binding, pending = self._plan, self._binding, pending_store(self._plan.spec, self.folder)
        assert self._heartbeat is not None
        executor.require(partial(reaches_output, self.store, self._heartbeat.path, f"{STAGING}/{self.folder}"))
        if works := plan.works:
            ends = list({file.uri: file for file in (works[0].files[0], works[-1].files[-1])}.values())
            executor.require(partial(reaches_source, ends, plan.spec.source.storage_options))
        features = {
            encoder.name: FeatureState(
                revision=REVISION,
                options=plan.spec.features[encoder.name].model_dump(mode="json"),
                inputs=schema_to_text(encoder.inputs),
                assets={
                    key: put(pending, "fitted/asset", ".bin", data, durable=False)
                    for key, data in plan.assets[encoder.name].items()
                },
            )
            for encoder in binding.encoders
        }
        context = BuildContext(
            attempt=attempt,
            folder=self.folder,
            spec=plan.spec,
            format=plan.format,
            schema=binding.schema,
            features=features,
            rule_inputs=binding.transforms.inputs,
            function=plan.function,
            splits=plan.splits,
            task_bytes=executor.budget.task_bytes,
            resumed=self.holds_work(),
            closed_columns=len(plan.reused.features) == len(features),
        )
        context.remember(binding.encoders, binding.transforms)
        return context

    def holds_work(self) -> bool:
        return any(not path.rpartition("/")[2].startswith(".") for path in self._staging.files(checkpoints.FOLDER))

    def leave(self, *, resumable: bool) -> None:
        """What is finished stays if a rerun could use it."""
        if self._heartbeat:
            self._heartbeat.stop()
        if not (resumable and self.holds_work()):
            self.store.remove_tree(f"{STAGING}/{self.folder}")
            # Those of attempts that were killed.
            for beat in all_beats(self.store):
                if beat.staging == self.folder:
                    remove_beat(self.store, beat.build)
            self.store.remove_if_empty(STAGING)
            for folder in self._new_folders:
                with suppress(OSError):
                    folder.rmdir()
