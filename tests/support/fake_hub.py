"""A loopback server with the parts of the Hub's HTTP API that the real client uses."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    """Stores repos in memory, and starts serving on construction."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo id -> branch -> commit hash
        self.commits = {}  # commit hash -> path -> content
        self.private_repos = set()
        self.lfs_blobs = {}  # SHA-256 -> content
        self.collection_items = []  # (collection slug, repo id)
        # If set, every request fails with this HTTP status.
        self.error_status = None
        # While this event is cleared, commits of checkpoints block.
        self.commits_allowed = threading.Event()
        self.commits_allowed.set()
        # Called with the path of each request, which it may delay.
        self.on_request = lambda path: None
        self.commit_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add_commit(self, repo_id, files, branch="main"):
        """Point `branch` at a new commit with exactly `files`, and return the commit hash."""
        commit = hashlib.sha1(f"{len(self.commits)}{self.url}".encode()).hexdigest()
        self.commits[commit] = files
        self.repos.setdefault(repo_id, {})[branch] = commit
        return commit

    def get_files(self, repo_id, branch):
        """Return the mutable map from paths to contents at the head of `branch`."""
        return self.commits[self.repos[repo_id][branch]]

    def resolve_revision(self, repo_id, revision):
        """Return the commit hash for a branch name or a commit hash."""
        return self.repos[repo_id].get(revision, revision)


class _ParentCommitMismatchError(Exception):
    pass


class _RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_request(self):
        self.request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.response_headers = {}
        path = urlsplit(self.path).path
        self.server.on_request(path)
        status, response = self.build_response(path)
        content = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        for name, value in (self.response_headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def build_response(self, path):
        if self.server.error_status:
            return self.server.error_status, {"error": "injected failure"}
        try:
            return 200, self.route_request(path)
        except KeyError:
            return 404, {"error": "not found"}
        except _ParentCommitMismatchError:
            return 412, {"error": "A commit has happened since. Please refresh and try again."}

    def route_request(self, path):
        repo = r"([^/]+/[^/]+)"
        routes = {
            "/api/repos/create": self.create_repo,
            "/api/validate-yaml": dict,
            "/api/collections/(.+)/items": self.add_collection_item,
            ".*/info/lfs/objects/batch": self.list_upload_urls,
            "/blobs/.*": self.store_lfs_blob,
            rf"(?:/datasets)?/{repo}/resolve/([^/]+)/(.+)": self.read_file,
            rf"/api/\w+/{repo}/branch/(.+)": self.create_branch,
            rf"/api/\w+/{repo}/preupload/(.+)": self.list_upload_modes,
            rf"/api/\w+/{repo}/commit/(.+)": self.create_commit,
            rf"/api/\w+/{repo}/tree/(.+)": self.list_tree,
            rf"/api/\w+/{repo}/revision/(.+)": self.get_repo_info,
            rf"/api/\w+/{repo}": self.get_repo_info,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, path):
                return handler(*map(unquote, match.groups()))
        raise KeyError(path)

    def create_repo(self):
        hub = self.server
        request = json.loads(self.request_body)
        repo_id = f"{request['organization']}/{request['name']}"
        with hub.commit_lock:
            if repo_id not in hub.repos:
                hub.add_commit(repo_id, {})
                if request.get("private") or request.get("visibility") == "private":
                    hub.private_repos.add(repo_id)
        return {"url": f"{hub.url}/{repo_id}"}

    def add_collection_item(self, slug):
        self.server.collection_items.append((slug, json.loads(self.request_body)["item"]["id"]))
        return {
            "slug": slug,
            "title": "",
            "owner": {},
            "position": 0,
            "private": True,
            "lastUpdated": "2025-01-01T00:00:00.000Z",
            "theme": "",
            "upvotes": 0,
            "items": [],
        }

    def list_upload_urls(self):
        blobs = json.loads(self.request_body)["objects"]
        for blob in blobs:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        return {"objects": blobs}

    def store_lfs_blob(self):
        self.server.lfs_blobs[hashlib.sha256(self.request_body).hexdigest()] = self.request_body
        return {}

    def read_file(self, repo_id, revision, path):
        commit = self.server.resolve_revision(repo_id, revision)
        content = self.server.commits[commit][path]
        self.response_headers["X-Repo-Commit"] = commit
        self.response_headers["ETag"] = hashlib.sha256(content).hexdigest()
        return content

    def create_branch(self, repo_id, branch):
        branches = self.server.repos[repo_id]
        branches.setdefault(branch, branches["main"])
        return {}

    def list_upload_modes(self, repo_id, branch):
        if branch not in self.server.repos[repo_id]:
            raise KeyError(branch)
        entries = []
        for file in json.loads(self.request_body)["files"]:
            mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
            entries.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        return {"files": entries}

    def create_commit(self, repo_id, branch):
        hub = self.server
        header, *operations = map(json.loads, self.request_body.splitlines())
        if any(operation["value"]["path"].endswith("manifest.json") for operation in operations):
            hub.commits_allowed.wait()
        with hub.commit_lock:
            if header["value"].get("parentCommit") not in (None, hub.repos[repo_id][branch]):
                raise _ParentCommitMismatchError
            files = dict(hub.get_files(repo_id, branch))
            for operation in operations:
                value = operation["value"]
                if operation["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif operation["key"] == "lfsFile":
                    files[value["path"]] = hub.lfs_blobs[value["oid"]]
                elif operation["key"] == "deletedFile":
                    del files[value["path"]]
            commit = hub.add_commit(repo_id, files, branch)
        return {"commitOid": commit, "commitUrl": f"{hub.url}/{repo_id}/commit/{commit}"}

    def list_tree(self, repo_id, revision):
        files = self.server.commits[self.server.resolve_revision(repo_id, revision)]
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def get_repo_info(self, repo_id, revision="main"):
        commit = self.server.resolve_revision(repo_id, revision)
        return {
            "id": repo_id,
            "sha": commit,
            "private": repo_id in self.server.private_repos,
            "siblings": [{"rfilename": path} for path in self.server.commits[commit]],
        }
