"""A Hub on loopback that lists repositories and serves their files, with faults to order."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34


def describe(name: str, content: bytes) -> dict:
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    entry = {"rfilename": name, "size": len(content), "blobId": blob}
    if name.endswith(".json"):
        return entry
    lfs = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry | {"blobId": "1" * 40, "lfs": lfs}  # git holds only a pointer to a large file


class Handler(BaseHTTPRequestHandler):
    server: "StandInHub"

    def log_message(self, *_: object) -> None:
        pass

    def reply(self, status: int, body: bytes = b"", location: str = "", sent: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body[:sent])

    def do_GET(self) -> None:
        path, repos = urlsplit(self.path).path, self.server.repos
        if (repo := path.removeprefix("/api/")) in repos:
            siblings = [describe(name, content) for name, content in repos[repo].items()]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        elif match := re.fullmatch(f"/(datasets/)?([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path):
            self.reply(302, location=f"/storage/{match[1] or 'models/'}{match[2]}/{match[3]}")
        elif match := re.fullmatch("/storage/([^/]+/[^/]+/[^/]+)/(.+)", path):
            self.send_file(match[2].rpartition("/")[2], repos[match[1]][match[2]])
        else:
            self.reply(404)

    def send_file(self, name: str, content: bytes) -> None:
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.requests.append((name, first))
        fault, part = self.server.faults.pop((name, first), None), content[first : last + 1]
        if fault == "refuse":
            self.reply(403)
        elif fault == "ignore range":
            self.reply(200, content)
        else:
            self.reply(206, part[::-1] if fault == "corrupt" else part, sent=10 if fault == "hang up" else None)


class StandInHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, bytes]] = {}  # by "datasets/OWNER/NAME" or "models/OWNER/NAME"
        self.requests: list[tuple[str, int]] = []  # file name and offset
        self.faults: dict[tuple[str, int], str] = {}  # what happens to such a request, once
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
