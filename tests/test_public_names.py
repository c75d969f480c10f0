"""The names that the manual and its examples show. Programs use them, so they keep working in every release."""

import ast
import importlib
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.environments import ROOT

NAMES = {
    "etl": "BudgetError BuildResult CheckError Dataset DatasetError EtlError InputError MissingExtraError Preprocessor "
    "SpecError StoreError __version__ build clean compact export init pin plan unpin write_report",
    "etl.augment": "Augment CropAndFlip",
    "etl.features.base": "Encoder Feature existing_column",
    "etl.flows.build": "build_dataset",
    "etl.flows.clean": "clean_dataset",
    "etl.graph.skipgram": "SkipGram",
    "etl.graph.triples": "NegativeTriples",
    "etl.options": "OptionError",
    "etl.pipeline.budget": "available_cores",
    "etl.progress": "LineProgress",
    "etl.reader.fetch": "Fetch",
    "etl.sources.base": "Format Part Probe Records Request",
    "etl.torch": "Fetch Loader",
}
# These import their trainer, which has an environment of its own.
INTEGRATIONS = {
    "etl.integrations.accelerate": "ShardsAccelerator",
    "etl.integrations.axolotl": "ShardsPlugin",
    "etl.integrations.huggingface": "Shards ShardsMixin ShardsSeq2SeqTrainer ShardsTrainer",
    "etl.integrations.lightning": "ShardsCallback",
    "etl.integrations.ludwig": "features metadata predict",
    "etl.integrations.nemo": "SpeechData labels",
    "etl.integrations.pytorch_tabular": "ShardsDataModule fit",
    "etl.integrations.trl": "Shards ShardsDPOTrainer ShardsKTOTrainer ShardsRewardTrainer ShardsSFTTrainer",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_documented_name_can_be_imported(module):
    assert [name for name in NAMES[module].split() if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("module", INTEGRATIONS)
def test_an_integration_defines_its_documented_names(module):
    nodes = ast.walk(ast.parse(Path(find_spec(module).origin).read_text()))
    defined = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.alias)}
    assert set(INTEGRATIONS[module].split()) <= defined


def test_every_import_in_the_manual_is_in_these_lists():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "docs/examples").rglob("*.py")]
    imports = {found for page in pages for found in re.findall(r"from (etl[\w.]*) import ([\w, ]+)", page.read_text())}
    shown = {(module, name.split()[0]) for module, names in imports for name in names.split(",")}
    listed = {(module, name) for module, names in (NAMES | INTEGRATIONS).items() for name in names.split()}
    assert {pair for pair in shown - listed if ".".join(pair) not in INTEGRATIONS} == set()
    assert ("etl.torch", "Loader") in shown
