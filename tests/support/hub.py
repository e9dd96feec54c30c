"""A loopback Hugging Face hub that serves files from disk."""

import hashlib
import re
import socket
from urllib.parse import unquote, urlsplit

from tests.support.http import Loopback

COMMIT = "c0ffee" + "0" * 34


class Hub(Loopback):
    def __init__(self):
        self.repos, self.gated, self.hashes = {}, set(), {}
        self.ignore_range = self.redirect = False
        self.cut_after = None  # bytes of the next file reply
        self.sent_bytes, self.ranges = 0, []
        super().__init__()

    def publish(self, repo, files):
        self.repos[repo] = files

    def handle(self, request):
        path = unquote(urlsplit(request.path).path)
        repo, action, rest = re.match(r"(?:/api/models|/cdn)?/([^/]+/[^/]+)/?(\w*)/?(.*)", path).groups()
        if repo not in self.repos:
            request.reply({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        elif action in ("", "revision"):
            request.reply({"id": repo, "sha": COMMIT})
        elif action == "tree":
            request.reply([self._listed(name, file) for name, file in self.repos[repo].items()])
        elif repo in self.gated and request.headers.get("Authorization") != "Bearer hf_test":
            request.reply({"error": "gated"}, 401, {"X-Error-Code": "GatedRepo"})
        elif self.redirect and not path.startswith("/cdn"):
            request.reply(b"", 302, {"Location": f"/cdn{request.path}"})
        else:
            self._send(request, self.repos[repo][rest.partition("/")[2]])

    def _listed(self, name, file):
        size = file.stat().st_size
        digest = self.hashes.get(name) or (hashlib.sha256(file.read_bytes()).hexdigest() if size < 2**24 else "0" * 64)
        return {
            "type": "file",
            "path": name,
            "size": size,
            "oid": "0",
            "lfs": {"oid": digest, "size": size, "pointerSize": 1},
        }

    def _send(self, request, file):
        size, wanted = file.stat().st_size, re.match(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        self.ranges.append(request.headers.get("Range"))
        partial = wanted and not self.ignore_range
        start, end = (int(wanted[1]), int(wanted[2] or size - 1) + 1) if partial else (0, size)
        request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)  # so that sent means received
        request.begin(206 if partial else 200, {"Content-Length": end - start})
        end, self.cut_after = min(end, start + (self.cut_after or size)), None
        with file.open("rb") as stream:
            stream.seek(start)
            while data := stream.read(min(2**16, end - stream.tell())):
                request.wfile.write(data)
                self.sent_bytes += len(data)
