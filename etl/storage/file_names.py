"""The names of the files that builds write. `etl clean` removes no others, and a new output may hold no others."""

import re

from etl.storage.heartbeat import FOLDER, STAGING
from etl.storage.inventory import FOLDERS

_DIGEST, _DRAFT = "[0-9a-f]{16}", r"\.draft-[0-9a-f]{32}"
_FOLDERS = "|".join([*FOLDERS, "manifests", "shards", r"shards/[\w-]+"])
# By the start of a file's name, its extension. The file's digest comes between the two.
_STEMS = {
    r"shards/[\w-]+/\d{3}-\d{6,}": "arrow",
    "fitted/(vocabulary|summaries|counts|rows|times|exceptions|departed|spared)": "arrow",
    "shards/list|fitted/(state|strata)|inputs/(files|expired|joins|dedup|dedup-files|copy)|filtered/examples": "json",
    "rejected/rows|inputs/(linked|rows)|filtered/duplicates": "parquet",
    "fitted/asset|inputs/(keys|signatures|verdicts)": "bin",
}

WRITTEN = re.compile(
    "|".join([*(rf"({stem})-{_DIGEST}\.{extension}" for stem, extension in _STEMS.items()), f"({_FOLDERS})/{_DRAFT}"])
)
STAGED = re.compile(rf"{STAGING}/({_DIGEST})/.+")
BEAT = re.compile(rf"{FOLDER}/(({_DIGEST})\.json|{_DRAFT})")
# What a build leaves if it is killed before its first commit, and what a desktop or git puts in an empty folder.
LEFT_OVER = re.compile(
    rf"{WRITTEN.pattern}|{STAGING}/({_DIGEST}|heartbeats|turns)/.*|({_FOLDERS})/\.lock"
    r"|(.*/)?\.(DS_Store|gitkeep|gitignore)"
)
