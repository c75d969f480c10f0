"""A loopback stand-in for the dataset API of the Hugging Face Hub: commits, trees in pages, and files behind a CDN."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_standInToken0123456789"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.*)")
_PAGE = 3


@dataclass
class Repository:
    access: str = "public"
    card: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)

    def push(self, files, branch="main"):
        """Commit these files beside the branch's others. None removes a file. Returns the commit."""
        tree = self.commits.get(self.branches.get(branch), {}) | files
        commit = hashlib.sha1(f"{id(self)} {len(self.commits)} {tree}".encode()).hexdigest()
        self.commits[commit] = {name: data for name, data in tree.items() if data is not None}
        self.branches[branch] = commit
        return commit


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def file_entry(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        if address.path.startswith("/cdn/"):
            data = hub.blobs[address.path[5:]]
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            return self.send(206, data[int(wanted[1]) : int(wanted[2]) + 1]) if wanted else self.send(200, data)
        if api := _API.fullmatch(address.path):
            name, action, revision, path = api.groups()
        elif file := _RESOLVE.fullmatch(address.path):
            action, (name, revision, path) = "resolve", file.groups()
        else:
            return self.refuse(401, "RepoNotFound")
        repository, path = hub.repositories.get(name), unquote(path or "")
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not is_known):
            return self.refuse(401, "RepoNotFound")
        revision = unquote(revision or "main")
        if (commit := repository.branches.get(revision, revision)) not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        files = repository.commits[commit]
        hub.requests.append((action, revision, path))
        if action == "tree":
            return self.tree(files, path, address)
        if action != "resolve":
            self.send(200, json.dumps({"id": name, "sha": commit, "cardData": repository.card}).encode())
            return hub.after_lookup()
        if repository.access == "gated" and not is_known:
            return self.refuse(401, "GatedRepo")
        if path not in files:
            return self.refuse(404, "EntryNotFound")
        hub.blobs[blob_id(files[path])] = files[path]
        return self.send(302, b"", Location=f"/cdn/{blob_id(files[path])}")

    def do_POST(self):
        """`paths-info`, by which older releases of the library ask for a file's size."""
        name, _, revision, _ = _API.fullmatch(self.path).groups()
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        repository = self.server.repositories[name]
        files = repository.commits[repository.branches.get(unquote(revision), revision)]
        self.send(200, json.dumps([file_entry(path, files[path]) for path in asked if path in files]).encode())

    def tree(self, files, folder, address):
        query, start = parse_qs(address.query), f"{folder}/" if folder else ""
        folders = {name.rsplit("/", n)[0] for name in files for n in range(1, name.count("/") + 1)}
        names = sorted(name for name in {*files, *folders} if name.startswith(start))
        if query.get("recursive", [""])[0].lower() != "true":
            names = [name for name in names if "/" not in name[len(start) :]]
        if folder and not names:
            return self.refuse(404, "EntryNotFound")
        entries = [
            file_entry(name, files[name])
            if name in files
            else {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
            for name in names
        ]
        first = int(query.get("cursor", [0])[-1])
        following = f'<{self.server.endpoint}{self.path}&cursor={first + _PAGE}>; rel="next"'
        more = {"Link": following} if first + _PAGE < len(entries) else {}
        return self.send(200, json.dumps(entries[first : first + _PAGE]).encode(), **more)

    def refuse(self, status, code):
        self.send(status, json.dumps({"error": code}).encode(), **{"X-Error-Code": code})

    def send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.after_lookup = lambda: None

    def repository(self, name="me/rows", **options):
        return self.repositories.setdefault(name, Repository(**options))

    def block(self, path, token=False):
        """A spec's block for a path of this server."""
        return {"path": path, "storage_options": {"endpoint": self.endpoint, "token": token}}

    def fetched(self):
        return {path for action, _, path in self.requests if action == "resolve"}


@contextmanager
def serving_hub():
    """Meanwhile it is this process's default Hub too, so that no request goes to the real one."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.endpoint)
        patch.setattr("etl.sources.hub._filesystems", {})
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
