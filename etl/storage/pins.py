"""Pins: named marks on versions, which `etl clean` never removes. Each is one small file beside the manifests."""

import re

from pydantic import PositiveInt

from etl.errors import InputError, listed
from etl.storage.manifest import read_manifest
from etl.storage.records import Record, load_json, validated
from etl.storage.store import Store

_FOLDER = "pins"
# Lower case alone, since some disks take `Best` and `best` for one file.
_NAME = "[a-z0-9][a-z0-9._-]{0,99}"
_PATH = re.compile(rf"{_FOLDER}/({_NAME})\.json")


class Pin(Record):
    version: PositiveInt


class PinResult(Record):
    uri: str
    added: dict[str, int] = {}  # noqa: RUF012
    removed: dict[str, int] = {}  # noqa: RUF012
    """The pins that were removed, or that were moved to another version, with the versions that they held."""
    pins: dict[str, int]
    """All pins of the dataset now: the version of each name."""


def read_pins(store: Store) -> dict[str, int]:
    pins = {}
    for match in filter(None, map(_PATH.fullmatch, store.files(_FOLDER))):
        try:
            data, place = store.read(match[0]), store.place(match[0])
        except FileNotFoundError:  # unpinned since the listing
            continue
        pins[match[1]] = validated(Pin, load_json(data, place), place).version
    return pins


def pin(store: Store, version: int | None, name: str | None) -> PinResult:
    """Pin `version`, or the newest complete one. A name that is in use moves to it."""
    if name is not None and not re.fullmatch(_NAME, name):
        raise InputError(
            f"--name: `{name}` is not a pin's name. Use up to 100 lower-case letters, digits, `.`, `_` and `-`."
        )
    version = read_manifest(store, version).version
    name, before = name or f"version-{version}", read_pins(store)
    _write(store, name, version)
    try:
        # A clean-up that began earlier has not seen the pin.
        read_manifest(store, version)
    except InputError:
        _write(store, name, before.get(name))
        raise
    moved = {name: before[name]} if before.get(name, version) != version else {}
    return PinResult(uri=str(store), added={name: version}, removed=moved, pins=read_pins(store))


def unpin(store: Store, version: int | None, name: str | None) -> PinResult:
    """Remove the pins that have this version and name. With neither, the dataset's only pin."""
    if not (pins := read_pins(store)):
        read_manifest(store)
        raise InputError(f"{store}: no version is pinned.")
    chosen = {key: held for key, held in pins.items() if name in (None, key) and version in (None, held)}
    if not chosen or (version is None and len(chosen) > 1):
        finding = "say which pin, with --version or --name" if chosen else "there is no such pin"
        raise InputError(f"{store}: {finding}. It has {listed([f'{key}: {held}' for key, held in pins.items()])}.")
    for key in chosen:
        _write(store, key, None)
    return PinResult(uri=str(store), removed=chosen, pins=read_pins(store))


def _write(store: Store, name: str, version: int | None) -> None:
    path = f"{_FOLDER}/{name}.json"
    if version is None:
        store.remove(path)
        store.remove_if_empty(_FOLDER)
    else:
        store.write(path, Pin(version=version).model_dump_json().encode())
