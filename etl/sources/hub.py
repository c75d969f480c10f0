"""Files of the Hugging Face Hub, at `hf://datasets/OWNER/NAME[@REVISION]/PATH`, through its own filesystem.

That filesystem keeps its listings for ever, so it is only asked about commits, which never change.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from etl.errors import InputError, require
from etl.storage.filesystems import Options, store_errors

_ADDRESS = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?+(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?P<path>(?:/.*)?)",
    re.S,
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN, on every machine of the build"
_filesystems: dict[tuple[int, str], Any] = {}
_lock = threading.Lock()


class Address(NamedTuple):
    kind: str
    name: str
    revision: str | None
    path: str
    """Empty, or with a leading slash."""
    root: str
    """All before the path."""

    @property
    def branch(self) -> str:
        """The address of the repository with its revision, however the spec spells them."""
        return self.at(self.revision or "main")

    def at(self, commit: str) -> str:
        """The address of the repository at a commit."""
        return f"hf://{'' if self.kind == 'model' else f'{self.kind}s/'}{self.name}@{commit}"


class HubFile(NamedTuple):
    uri: str
    address: str
    """`uri` at one commit."""
    size_bytes: int
    blob_id: str
    """Git's hash of the content, or of the pointer that holds the content's hash."""


def is_hub(uri: str) -> bool:
    return uri.startswith("hf://") and not uri.startswith("hf://buckets/")


def is_about_dataset(uri: str) -> bool:
    """Whether this is the loading script or the description that older repositories have beside their data."""
    return is_hub(uri) and bool(re.fullmatch(r"/(dataset_infos\.json|[^/]*\.py)", parse(uri).path))


def parse(uri: str) -> Address:
    if not (match := _ADDRESS.fullmatch(uri)):
        raise InputError(f"{uri}: the Hub's addresses are like `hf://datasets/OWNER/NAME/data/`.")
    revision = match["revision"] and unquote(match["revision"])
    return Address(match["kind"] or "model", match["name"], revision, match["path"], uri[: match.start("path")])


def find(uri: str, options: Options, commits: dict[str, str], *, pattern: bool) -> list[HubFile]:
    """The files at or below `uri`. Its revision is looked up only if `commits` lacks it, and is then added."""
    address, filesystem = parse(uri), _filesystem(options)
    root = _pinned(address, options, commits)
    with _hub_errors(address, options):
        paths = filesystem.glob(root + address.path, detail=True) if pattern else {root + address.path: {}}
        found = {name: info for name, info in paths.items() if info.get("type") == "file"}
        for folder in paths.keys() - found.keys():
            found |= filesystem.find(folder, detail=True)
    return [
        HubFile(address.root + f"hf://{name}".removeprefix(root), f"hf://{name}", info["size"], info["blob_id"])
        for name, info in found.items()
    ]


def file_at(uri: str, options: Options, commits: dict[str, str]) -> HubFile | None:
    address = parse(uri)
    pinned = _pinned(address, options, commits) + address.path
    with suppress(FileNotFoundError):
        if (info := _details(pinned, options))["type"] == "file":
            return HubFile(uri, pinned, info["size"], info["blob_id"])
    return None


def configs_of(uri: str, options: Options) -> list[dict[str, Any]]:
    """The subsets that the repository's card lists, each with its files."""
    card = _info(parse(uri), options, "cardData").card_data
    return (card and card.get("configs")) or []


def read_range(uri: str, start: int, end: int, options: Options) -> bytes:
    size_bytes = _details(uri, options)["size"]
    with _hub_errors(parse(uri), options):
        return _filesystem(options).cat_file(uri, start=start, end=end, size=size_bytes, cache_type="none")


def _pinned(address: Address, options: Options, commits: dict[str, str]) -> str:
    with _lock:
        if address.branch not in commits:
            commits[address.branch] = _info(address, options, "sha").sha
    return address.at(commits[address.branch])


def _details(uri: str, options: Options) -> dict[str, Any]:
    # The first call lists the file's folder. Threads must not all do that, since the Hub limits such requests.
    with _lock:
        filesystem = _filesystem(options)
        with _hub_errors(parse(uri), options):
            return filesystem.info(uri)


def _info(address: Address, options: Options, part: str) -> Any:
    api = require("huggingface_hub", "hub").HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
    with _hub_errors(address, options):
        return api.repo_info(address.name, revision=address.revision, repo_type=address.kind, expand=[part])


def _filesystem(options: Options) -> Any:
    """One for the process. The library would make one for each thread, and each would list everything again."""
    key = os.getpid(), repr(sorted(options.items()))
    if key not in _filesystems:
        _filesystems[key] = require("huggingface_hub", "hub").HfFileSystem(**options, skip_instance_cache=True)
    return _filesystems[key]


@contextmanager
def _hub_errors(address: Address, options: Options) -> Iterator[None]:
    from huggingface_hub import errors

    place = address.at("").removesuffix("@")
    with store_errors(place, options):
        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"{place}: this {address.kind} is gated. Accept its terms on its page, then {_LOG_IN}."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{place}: there is no branch, tag or commit `{address.revision}`.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            hint = f" A dataset is at `hf://datasets/{address.name}`." if address.kind == "model" else ""
            raise InputError(
                f"{place}: the Hub has no such {address.kind}, or it is private: if so, {_LOG_IN}.{hint}"
            ) from None
