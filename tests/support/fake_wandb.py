"""The part of the Weights & Biases HTTP API that the real client needs, on loopback.

The server stores history lines by offset and reports the last one on resume. From that line,
wandb-core computes the resumed step, and itself drops every row logged with a lower step.
"""

import base64
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "0123456789" * 4
_ENTITY = {"id": "entity-id", "name": "team"}


@dataclass
class StoredRun:
    project: str
    name: str
    display_name: str | None = None
    config: str = "{}"
    exit_code: int | None = None
    # File name -> line offset -> line. A retried request overwrites the same offsets.
    streams: dict = field(default_factory=dict)

    def get_lines(self, stream):
        return [line for _, line in sorted(self.streams.get(f"wandb-{stream}", {}).items())]

    def get_history(self, key):
        rows = map(json.loads, self.get_lines("history.jsonl"))
        return [(row["_step"], row[key]) for row in rows if key in row]

    def to_bucket(self):
        history, events = self.get_lines("history.jsonl"), self.get_lines("events.jsonl")
        client_config = json.loads(self.config).get("_wandb", {}).get("value", {})
        return {
            "id": f"{self.project}/{self.name}",
            "name": self.name,
            "displayName": self.display_name,
            "project": {"id": self.project, "name": self.project, "entity": _ENTITY},
            "config": self.config,
            "wandbConfig": json.dumps({"t": client_config["t"]} if "t" in client_config else {}),
            "summaryMetrics": (self.get_lines("summary.json") or ["{}"])[-1],
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": len(events),
            "eventsTail": json.dumps(events[-1:]),
            "logLineCount": 0,
            "tags": [],
        }


class FakeWandb(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.uploads = {}
        # Requests whose path contains `error_path` get `error_status`; 0 drops the connection.
        self.error_status = None
        self.error_path = "/"
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def execute_graphql(self, query, variables):
        match re.search(r"(?:query|mutation) (\w+)", query)[1]:
            case "Viewer":
                user = {"id": "user-id", "entity": _ENTITY["name"], "username": "user"}
                return {"viewer": user | {"flags": "{}", "teams": {"edges": []}}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "RunResumeStatus":
                run = self.runs.get(f"{variables['project']}/{variables['name']}")
                return {"model": {"entity": _ENTITY, "bucket": run and run.to_bucket()}}
            case "UpsertBucket":
                return {"upsertBucket": self.upsert_run(variables)}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{name}"}
                    for name in variables["files"]
                ]
                run_id = variables["run"]
                return {"createRunFiles": {"runID": run_id, "uploadHeaders": [], "files": files}}
        return {}

    def upsert_run(self, variables):
        run_id = variables.get("id") or f"{variables['project']}/{variables['name']}"
        if inserted := run_id not in self.runs:
            self.runs[run_id] = StoredRun(variables["project"], variables["name"])
        run = self.runs[run_id]
        run.display_name = variables.get("displayName") or run.display_name
        run.config = variables.get("config") or run.config
        return {"bucket": run.to_bucket(), "inserted": inserted}

    def append_streams(self, run_id, request):
        run = self.runs[run_id]
        for name, chunk in request.get("files", {}).items():
            run.streams.setdefault(name, {}).update(enumerate(chunk["content"], chunk["offset"]))
        run.exit_code = request.get("exitcode") if request.get("complete") else None
        return {"exitcode": None, "limits": {}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        with self.server.lock:
            status, response = self.route_request(body)
        if status:
            content = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_request

    def route_request(self, body):
        server = self.server
        if server.error_status is not None and server.error_path in self.path:
            return server.error_status, {"errors": [{"message": "injected error"}]}
        if self.path.startswith("/upload/"):
            server.uploads[self.path.removeprefix("/upload/")] = body
            return 200, {}
        credentials = base64.b64encode(f"api:{API_KEY}".encode()).decode()
        if self.headers.get("Authorization") != f"Basic {credentials}":
            return 401, {"errors": [{"message": "user is not logged in"}]}
        if self.path == "/graphql":
            request = json.loads(body)
            return 200, {"data": server.execute_graphql(request["query"], request.get("variables"))}
        if match := re.fullmatch(r"/files/[^/]+/(.+)/file_stream", self.path):
            return 200, server.append_streams(match[1], json.loads(body))
        return 404, {"errors": [{"message": "not found"}]}
