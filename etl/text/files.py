"""Find a tokenizer's files, in a folder or on the Hugging Face Hub, and choose what a dataset keeps of them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from etl.encoding import detect_encoding
from etl.errors import require
from etl.options import OptionError
from etl.storage.filesystems import absolute, open_filesystem, protocol_of, store_errors, without_secrets
from etl.text.tokenizer import AFFIXES, SENTENCEPIECE, SPECIAL, TOKENIZER, VOCABULARY

TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "tool_use.jinja"

# A file of the tokenizer by name, or None if it has no such file.
Fetch = Callable[[str], bytes | None]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r".*\.(json|model)")
_MODELS = (SENTENCEPIECE, "spiece.model", "sentencepiece.model")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_files(
    name: str, revision: str | None, folder: str, *, templates: bool, as_saved: bool = False
) -> dict[str, bytes]:
    """The files to store for a tokenizer. `name` is a file, a folder or a model on the Hub, tried in that order."""
    fetch, model = _located(name, revision, folder)
    try:
        model = _first(fetch, TOKENIZER, *_MODELS) if model is None else model
    except OptionError:
        # Offline, the cache cannot tell that a model has no tokenizer.json, but it may hold its other files.
        if not _characters(fetch):
            raise
    characters = _characters(fetch) if model is None else {}
    if model is None and not characters:
        raise OptionError(
            "tokenizer", f"`{name}` has no tokenizer.json, no SentencePiece model and no vocab.json of characters."
        )
    config = _object(fetch("tokenizer_config.json"), "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config = _object(fetch("special_tokens_map.json"), "special_tokens_map.json") | config
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    special = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
    files = {SPECIAL: json.dumps(special, sort_keys=True).encode()}
    if model is None:
        added = {token["content"]: int(number) for number, token in config.get("added_tokens_decoder", {}).items()}
        files[VOCABULARY] = vocabulary_file(added | characters, folder)
    elif model.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        files[TOKENIZER] = _definition(model.removeprefix(b"\xef\xbb\xbf"), {} if as_saved else config, fetch)
    else:
        files[SENTENCEPIECE] = model
        if not as_saved and (affixes := _affixes(config, fetch)):
            files[AFFIXES] = json.dumps(affixes).encode()
    return files | (_templates(fetch, config) if templates else {})


def model_files(name: str, folder: str) -> Fetch:
    """The other files of a tokenizer's model, such as config.json. Raises OptionError if there is no such model."""
    return _located(name, None, folder)[0]


def read_file(key: str, name: str, folder: str) -> str:
    """The text of the file that an option names."""
    uri = absolute(name, folder)
    data = _read(uri)
    if data is None:
        raise OptionError(key, f"there is no file {without_secrets(uri)}.")
    return _text(data, key, without_secrets(uri))


def vocabulary_file(given: str | Sequence[str] | Mapping[str, int], folder: str) -> bytes:
    """Tokens with their ids, from a list, a mapping, or a file: JSON, or a token a line with or without its id."""
    content: Any = given
    if isinstance(given, str):
        text = read_file("vocabulary", given, folder)
        if without_secrets(given).lower().endswith(".json"):
            try:
                content = json.loads(text)
            except ValueError as error:
                raise OptionError("vocabulary", f"{given} is not valid JSON: {error}.") from None
        else:
            content = text.replace("\r\n", "\n").rstrip("\n").split("\n")
            pairs = [re.fullmatch(r"(.+?)[ \t]+(\d+)[ \t]*", line) for line in content]
            if all(pairs):
                content = [(pair[1], int(pair[2])) for pair in pairs if pair]
    if isinstance(content, Mapping):
        entries = list(content.items())
    else:
        listed = content if isinstance(content, list | tuple) else [None]
        entries = [entry if isinstance(entry, tuple) else (entry, number) for number, entry in enumerate(listed)]
    if not entries or not all(type(token) is str and type(n) is int and 0 <= n < 1 << 24 for token, n in entries):
        raise OptionError("vocabulary", "expected a list of tokens, or a mapping from tokens to ids from 0.")
    seen: set[str | int] = set()
    for entry in (entry for pair in entries for entry in pair):
        if entry in seen:
            raise OptionError("vocabulary", f"it has the {'id' if type(entry) is int else 'token'} {entry!r} twice.")
        seen.add(entry)
    return json.dumps(dict(entries)).encode()


def _located(name: str, revision: str | None, folder: str) -> tuple[Fetch, bytes | None]:
    """The files of the model, and the content of `name` if that is a file."""
    uri = absolute(name, folder)
    filesystem, path = open_filesystem(uri)
    with store_errors(uri):
        is_file, is_folder = filesystem.isfile(path), filesystem.isdir(path)
    if not (is_file or is_folder):
        if _HUB_NAME.fullmatch(name) and not _FILE_NAME.fullmatch(name):
            return cache(_from_hub(name, revision)), None
        raise OptionError("tokenizer", f"there is no file or folder {without_secrets(uri)}.")
    if revision is not None:
        raise OptionError("revision", f"`revision` is for a model on the Hub, and `{name}` is a path.")
    parent, _, file_name = uri.rpartition("/") if is_file else (uri, "", "")
    # Files beside a tokenizer belong to it only if it has its usual name.
    alone = is_file and file_name not in (TOKENIZER, *_MODELS)
    return cache(lambda file: None if alone else _read(f"{parent}/{file}")), _read(uri) if is_file else None


def _read(uri: str) -> bytes | None:
    filesystem, path = open_filesystem(uri)
    if protocol_of(uri) == "file" and not Path(path).is_file():
        return None
    try:
        with store_errors(uri):
            return filesystem.cat_file(path)
    except FileNotFoundError:
        return None


def _text(data: bytes, key: str, name: str) -> str:
    encoding = detect_encoding(data)
    with suppress(UnicodeDecodeError):
        # UTF-16 without a byte order mark passes for UTF-8 with a NUL beside every letter.
        if encoding and (text := data.decode(encoding)).count("\0") <= 1:
            return text.removeprefix("\ufeff")
    raise OptionError(key, f"the encoding of {name} is not clear. Save the file as UTF-8.")


def _first(fetch: Fetch, *names: str) -> bytes | None:
    return next((data for data in map(fetch, names) if data is not None), None)


def _characters(fetch: Fetch) -> dict[str, int]:
    """A CTC model's vocab.json, whose tokens are characters or special ones in brackets. Empty for any other."""
    vocabulary = _object(fetch(VOCABULARY), VOCABULARY)
    return vocabulary if all(re.fullmatch(r"(?s).|<.+>|\[.+\]", token) for token in vocabulary) else {}


def _from_hub(name: str, revision: str | None) -> Fetch:
    hub = require("huggingface_hub", "text")
    errors = require("huggingface_hub.errors", "text")
    download = partial(hub.hf_hub_download, name)
    reached = False

    def fetch(file: str) -> bytes | None:
        nonlocal revision, reached
        try:
            path = Path(download(file, revision=revision))
        except Exception as error:  # the client's errors share no narrower base class across its releases
            # Offline, a file that the model lacks cannot be told from one that is not cached.
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and (reached or not unreachable):
                return None
            cause = " ".join(str(error).split())
            raise OptionError(
                "tokenizer", f"`{name}` is no file or folder, and the Hugging Face Hub did not give it: {cause}"
            ) from None
        # The rest must come from the same commit, and with a commit's hash the cache answers without a request.
        if not reached and re.fullmatch(r"[0-9a-f]{40}", path.parent.name):
            revision = path.parent.name
        reached = True
        return path.read_bytes()

    return fetch


def _object(data: bytes | None, name: str) -> dict[str, Any]:
    try:
        content = json.loads(data or b"{}")
    except ValueError as error:
        raise OptionError("tokenizer", f"its {name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise OptionError("tokenizer", f"its {name} does not hold a JSON object.")
    return content


def _definition(definition: bytes, config: Mapping[str, Any], fetch: Fetch) -> bytes:
    """The tokenizer.json as transformers 5 builds it. That adds the tokens that only tokenizer_config.json lists, and
    its GPT-2 class drops the step that splits digits, which changes how the white space before a number is cut."""
    content = _object(definition, TOKENIZER)
    if "model" not in content:
        raise OptionError(
            "tokenizer", "the file is not a tokenizer.json. A vocab.json of characters goes under `vocabulary`."
        )
    known = {token["content"] for token in content.get("added_tokens", ())}
    more = [
        {"id": int(number), "content": token["content"], **{flag: bool(token.get(flag)) for flag in _FLAGS}}
        for number, token in config.get("added_tokens_decoder", {}).items()
        if token["content"] not in known
    ]
    changes: dict[str, Any] = {}
    if more:
        changes["added_tokens"] = sorted([*content.get("added_tokens", ()), *more], key=lambda token: token["id"])
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers", ())
    is_gpt2 = config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast")
    if is_gpt2 and [step.get("type") for step in steps] == ["Digits", "ByteLevel"]:
        # Other kinds of model, such as Granite, get their file as it is.
        kind = _object(fetch("config.json"), "config.json").get("model_type")
        changes |= {"pre_tokenizer": steps[1]} if kind in (None, "gpt2", "llama", "starcoder2") else {}
    return json.dumps(content | changes).encode() if changes else definition


def _affixes(config: Mapping[str, Any], fetch: Fetch) -> list[str]:
    """The tokens that transformers puts around the texts of a SentencePiece model. T5's class always adds EOS."""
    model = _object(fetch("config.json"), "config.json") if "tokenizer_class" not in config else {}
    kind = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    if re.match(r"(?i)(m|um)?t5", str(kind)):
        return ["eos_token"]
    return [name for name in ("bos_token", "eos_token") if config.get(f"add_{name}")]


def _templates(fetch: Fetch, config: Mapping[str, Any]) -> dict[str, bytes]:
    if (default := fetch(TEMPLATE)) is not None:
        found = {TEMPLATE: default, TOOL_TEMPLATE: fetch(f"additional_chat_templates/{TOOL_TEMPLATE}")}
        return {name: _text(data, "tokenizer", name).encode() for name, data in found.items() if data is not None}
    listed = config.get("chat_template") or []
    named = {"default": listed} if isinstance(listed, str) else {entry["name"]: entry["template"] for entry in listed}
    return {
        file: named[key].encode() for key, file in (("default", TEMPLATE), ("tool_use", TOOL_TEMPLATE)) if key in named
    }
