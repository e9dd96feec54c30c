"""A proxy that plants a fault in front of a real server."""

import json

import httpx

from tests.support.http import Loopback


class Proxy(Loopback):
    """`ask` may change a chat request, and `tell` each event of its reply. `slots` is what /props is made to say.

    `heard` keeps the server's replies by request. Proxies that share it ask the server only what is new to it.
    """

    def __init__(self, upstream, heard, ask=lambda body: body, tell=lambda body, event: None, slots=1):
        self.upstream, self.heard, self.ask, self.tell, self.slots = upstream, heard, ask, tell, slots
        super().__init__()

    def handle(self, request):
        body = request.body() if request.command == "POST" else None
        if request.path == "/v1/chat/completions":
            self._chat(request, body)
            return
        response = httpx.request(request.command, self.upstream + request.path, json=body)
        if request.path == "/props":
            request.reply(response.json() | {"total_slots": self.slots})
        else:
            request.reply(response.content, response.status_code)

    def _chat(self, request, body):
        asked = self.ask(body)
        key = json.dumps(asked)
        if key not in self.heard:
            self.heard[key] = httpx.post(self.upstream + request.path, json=asked, timeout=300)
        response = self.heard[key]
        if not response.is_success:
            request.reply(response.content, response.status_code)
        elif body["stream"]:
            events = [self._told(body, line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
            request.reply("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode())
        else:
            request.reply(self._told(body, response.text).encode())

    def _told(self, body, text):
        event = json.loads(text)
        self.tell(body, event)
        return json.dumps(event)


def said_in(event):
    """The delta or the message of an event, to be changed in place."""
    choice = (event.get("choices") or [{}])[0]
    return choice.get("delta") or choice.get("message") or {}
