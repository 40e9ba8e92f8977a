"""A real registry that wants a password, behind a proxy that imposes a pull limit.

Usage: limited_registry.py FOLDER. While FOLDER/refusals holds a number above 0, a request for a
manifest lowers it, and gets the answer that Docker Hub's documentation gives for its limit.
"""

import http.client
import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[1])
LIMIT = {
    "errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your pull rate limit."}]
}


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        left = int((FOLDER / "refusals").read_text())
        if "/manifests/" in self.path and left > 0:
            (FOLDER / "refusals").write_text(str(left - 1))
            status, body = 429, json.dumps(LIMIT).encode()
            headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        else:
            registry = http.client.HTTPConnection("127.0.0.1", 5001)
            accepted = {"Accept": ", ".join(self.headers.get_all("Accept", []))}
            registry.request(self.command, self.path, headers=dict(self.headers) | accepted)
            answer = registry.getresponse()
            status, headers, body = answer.status, answer.getheaders(), answer.read()
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


settings = {
    "version": "0.1",
    "storage": {"filesystem": {"rootdirectory": str(FOLDER / "storage")}},
    "http": {"addr": "127.0.0.1:5001"},
    "auth": {"htpasswd": {"realm": "tests", "path": str(FOLDER / "passwords")}},
}
(FOLDER / "settings.yaml").write_text(json.dumps(settings))
server = ThreadingHTTPServer(("127.0.0.1", 5000), Proxy)
subprocess.Popen(["docker-registry", "serve", FOLDER / "settings.yaml"])
server.serve_forever()
