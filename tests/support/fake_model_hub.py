"""A server on this machine that answers as the Hugging Face hub does for one model, `org/model`.

It takes uploads by the holder of `TOKEN`, with the weights through Git LFS.
"""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_of_this_test"


class FakeModelHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.references = {}
        self.downloads = []
        self.is_private = None  # until it is created
        self.large_files = {}
        self.failing = ()  # how the paths begin whose uploads fail
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def push(self, folder, *references):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self.commit(files, *references)

    @property
    def files(self):
        return self.commits.get(self.references.get("main"), {})

    def commit(self, files, *references):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.references |= dict.fromkeys(("main", commit, *references), commit)
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path.removeprefix("/api/models")
        if not path.startswith("/org/model"):
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        action, revision, *name = path.split("/")[3:] or ("revision", "main")
        commit = hub.references.get(unquote(revision))
        if commit is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "revision":
            info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer_json(info | {"private": hub.is_private})
        name = "/".join(name)
        if self.command == "GET":
            hub.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
        return self.answer(200, files[name], headers)

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer_json({"error": "Invalid credentials"}, 401)
        if self.path.startswith(hub.failing):
            return self.answer_json({"error": "Out of order"}, 500)
        if self.path == "/api/repos/create":
            status = 200 if hub.is_private is None else 409
            if status == 200:
                hub.is_private = is_private_in(json.loads(body))
                hub.commit({})
            return self.answer_json({"url": f"{hub.url}/org/model"}, status)
        if self.path == "/api/validate-yaml":
            return self.answer_json({})
        if self.path == "/api/models/org/model/preupload/main":
            return self.answer_json({"files": [upload_mode(file) for file in json.loads(body)["files"]]})
        if self.path == "/org/model.git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            actions = ({"actions": {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}} for each in objects)
            return self.answer_json({"objects": [a | b for a, b in zip(objects, actions, strict=True)]})
        assert self.path == "/api/models/org/model/commit/main"
        commit = hub.commit(self.after_commit(map(json.loads, body.splitlines())))
        return self.answer_json({"commitUrl": f"{hub.url}/org/model/commit/{commit}", "commitOid": commit})

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.startswith(self.server.failing):
            return self.answer_json({"error": "Out of room"}, 507)
        if self.path == "/api/models/org/model/settings":
            self.server.is_private = is_private_in(json.loads(body))
        else:
            self.server.large_files[self.path.removeprefix("/lfs/")] = body
        return self.answer_json({})

    def after_commit(self, operations):
        files = dict(self.server.files)
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        return files

    def answer_json(self, content, status=200):
        self.answer(status, json.dumps(content).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def is_private_in(settings):
    return settings.get("private", settings.get("visibility") == "private")


def upload_mode(file):
    is_large = file["path"].endswith((".safetensors", ".gguf"))
    return {"path": file["path"], "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}


@contextmanager
def serving_model_hub(monkeypatch, cache):
    """huggingface_hub speaks to it alone meanwhile."""
    with FakeModelHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()
