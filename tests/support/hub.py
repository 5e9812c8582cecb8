"""A stand-in for the Hugging Face hub on loopback, for the real hub client."""

import hashlib
import json
import os
import signal
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from tests.support.serving import eventually, launched

REPO = "owner/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}  # files by revision
        self.requests = []
        self.downloads = set()
        self.knows_ranges = False  # as some mirrors do not
        self.ranged_bytes = 0
        self.gated = False
        self.outage = None
        self.stalls_in = None  # a file whose download never ends
        self.answering = threading.Event()
        self.answering.set()

    def publish(self, folder):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
        return self.main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if not hub.answering.is_set():
            return hub.answering.wait()
        if hub.outage:
            return self.reply(503, b"", {}) if hub.outage == "answers 503" else None
        _, known, rest = path.partition(f"/{REPO}")
        if not known:
            return self.refuse(401, "RepoNotFound")
        action, revision, *name = (rest or "/revision/main").strip("/").split("/")
        name = "/".join(name)
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        if action == "resolve":
            if hub.gated:
                return self.refuse(401, "GatedRepo")
            if wanted := self.headers.get("Range"):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                part = files[name][first : last + 1] if hub.knows_ranges else files[name]
                hub.ranged_bytes += len(part)
                return self.reply(206 if hub.knows_ranges else 200, part, {})
            if self.command == "GET":
                hub.downloads.add(name)
            if self.command == "GET" and name == hub.stalls_in:
                hub.answering.clear()
                return hub.answering.wait()
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'})
        entries = [
            {"type": "file", "path": file, "size": len(content), "oid": digests[file]}
            | {"lfs": {"size": len(content), "oid": digests[file], "sha256": digests[file], "pointerSize": 1}}
            for file, content in files.items()
        ]
        listing = entries if action == "tree" else {"id": REPO, "sha": commit}
        return self.reply(200, json.dumps(listing).encode(), {})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(status, b"", {"X-Error-Code": code})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub(monkeypatch, cache):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.answering.set()
        server.shutdown()


def serving_from(cache, **options):
    settings = {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_OFFLINE": "0",
    }
    env = os.environ | settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    return launched(REPO, "--download-dir", cache, "--device", "cpu", env=env, **options)


def stop_while_downloading(hub, name, cache):
    """Ends a server once a part of that file is in `cache`."""
    hub.stalls_in = name
    with serving_from(cache) as server:
        eventually(lambda: not hub.answering.is_set(), 120)
        assert list(cache.rglob("*.incomplete"))
        children = server.children()
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.ends_with(children) == 0
