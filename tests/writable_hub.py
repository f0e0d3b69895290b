"""A Hub on loopback that takes commits from the real client, and serves the newest. Every file travels inline."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = r"([^/]+/[^/]+)"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, value=b"", **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if hub.refuses(path):
            return self.reply(403, {"error": "refused"})
        for pattern, route in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                known = route is Handler.create or match[1] in hub.repos
                return route(self, body, *match.groups()) if known else self.reply(404, X_Error_Code="RepoNotFound")
        self.reply(404)

    do_GET = do_HEAD = do_POST = answer

    def create(self, body):
        wish = json.loads(body)
        name = f"{wish['organization']}/{wish['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.private.setdefault(name, wish.get("private") or wish.get("visibility") == "private")
        self.server.repos.setdefault(name, {})
        self.reply(status, {"url": f"{self.server.url}/{name}"})

    def describe(self, _, name):
        files = [{"rfilename": path} for path in self.server.repos[name]]
        self.reply(200, {"id": name, "sha": self.server.head, "siblings": files})

    def list_tree(self, _, name):
        files = self.server.repos[name].items()
        entries = [{"path": path, "size": len(x), "oid": hashlib.sha1(x).hexdigest()} for path, x in files]
        self.reply(200, [entry | {"type": "file"} for entry in entries])

    def preupload(self, body, _):
        inline = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply(200, {"files": [{"path": file["path"]} | inline for file in json.loads(body)["files"]]})

    def commit(self, body, name):
        files = dict(self.server.repos[name])
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        self.server.repos[name] = files
        self.server.commits.append(sorted(files))
        self.reply(
            200, {"commitOid": self.server.head, "commitUrl": f"{self.server.url}/{name}/commit/{self.server.head}"}
        )

    def squash(self, *_):
        self.reply(200, {})

    def send_file(self, _, name, path):
        content = self.server.repos[name][path]
        self.reply(200, content, X_Repo_Commit=self.server.head, ETag=f'"{hashlib.sha1(content).hexdigest()}"')


ROUTES = {
    "/api/repos/create": Handler.create,
    f"/api/(?:models|datasets)/{REPO}(?:/revision/[^/]+)?": Handler.describe,
    f"/api/datasets/{REPO}/tree/[^/]+": Handler.list_tree,
    f"/api/models/{REPO}/preupload/main": Handler.preupload,
    f"/api/models/{REPO}/commit/main": Handler.commit,
    f"/api/models/{REPO}/super-squash/main": Handler.squash,
    f"(?:/datasets)?/{REPO}/resolve/[^/]+/(.+)": Handler.send_file,
}


class WritableHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private = {}, {}  # by OWNER/NAME: each file's content, and the visibility at its making
        self.requests, self.commits = [], []  # paths; and the files that a repository held after each commit
        self.refuses = lambda path: False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def head(self):
        return f"{len(self.commits):040x}"
