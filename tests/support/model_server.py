"""This module serves a scripted model over real HTTP. It tests plumbing, not ability."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


@dataclass
class Stream:
    """Server-sent events as given, and functions to call between them.

    Then the stream closes, stalls, or drops midway.
    """

    events: list
    then: str = "close"


@dataclass
class Refusal:
    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)  # fields of the error


@dataclass
class Code:
    """A cell: a tool call where the request offers tools, and else a fenced block."""

    code: str


def deltas(*pieces, finish="stop", usage=USAGE, then="close"):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}

    def chunk(delta, reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    events = [piece if callable(piece) else chunk(piece) for piece in pieces]
    if finish:
        events.append(chunk({}, finish))
        events += [head | {"choices": [], "usage": usage}] if usage else []
        events.append("[DONE]")
    return Stream(events, then)


def call(arguments, name="python", **more):
    function = {"name": name, "arguments": arguments}
    return {
        "tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function} | more]
    }


def whole(stream):
    """A stream of one delta, as a reply that is no stream."""
    first, ending, counts, _ = stream.events
    choice = first["choices"][0] | {"finish_reason": ending["choices"][0]["finish_reason"]}
    choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta")
    return first | {"object": "chat.completion", "choices": [choice], "usage": counts["usage"]}


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}}
        self.orders = {}  # by path: from a request's body to a status and a text
        self.requests = []
        self.window = None  # with one, tokens are counted, at four characters each
        self.overflows = 0
        self.answer = lambda request: Refusal(400, "The script has ended.")
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def script(self, *replies):
        remaining = iter(replies)
        self.answer = lambda request: next(remaining, Refusal(400, "The script has ended."))

    def script_by_task(self, side=lambda prompt: "A summary.", **scripts):
        """Each agent follows the script that the first word of its first message names."""
        remaining = {}

        def answer(request):
            first = next(m["content"] for m in request["messages"] if m["role"] == "user")
            if request["headers"]["x-turn-type"] == "side":
                return side(first)
            session = request["headers"]["x-session-id"]
            if session not in remaining:
                remaining[session] = iter(scripts[first.split()[0]])
            return next(remaining[session], Refusal(400, "The script has ended."))

        self.answer = answer

    def last_message(self, request=-1):
        return self.requests[request]["messages"][-1]["content"]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # the client left
            raise


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.send(
            200 if page else 404, page.decode() if isinstance(page, bytes) else json.dumps(page)
        )

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path in self.server.orders:
            status, said = self.server.orders[self.path](request)
            return self.send(status, said)
        if not {"messages", "input", "contents"} & request.keys():
            return self.do_GET()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request |= {"headers": headers, "path": self.path, "arrived": time.monotonic()}
        self.server.requests.append(request)
        tokens = len(json.dumps([request.get("messages"), request.get("tools")])) // 4
        usage = USAGE | ({"prompt_tokens": tokens} if self.server.window else {})
        if self.server.window and tokens > self.server.window:
            self.server.overflows += 1
            reply = Refusal(400, "This model's maximum context length was exceeded.")
        else:
            reply = self.server.answer(request)
        if isinstance(reply, Refusal):
            error = {"type": "error", "error": {"type": "error", "message": reply.message}}
            error["error"] |= reply.more
            return self.send(reply.status, json.dumps(error), reply.headers)
        if isinstance(reply, dict):  # for a client that wants no stream
            return self.send(200, json.dumps(reply))
        if isinstance(reply, Code) and request.get("tools"):
            piece = call(json.dumps({"code": reply.code}), id=f"call{len(self.server.requests)}")
            reply = deltas(piece, finish="tool_calls", usage=usage)
        elif isinstance(reply, Code):
            reply = f"```python\n{reply.code}\n```"
        reply = deltas({"content": reply}, usage=usage) if isinstance(reply, str) else reply
        if self.path.endswith("/chat/completions") and not request.get("stream"):
            return self.send(200, json.dumps(whole(reply)))
        return self.stream(reply)

    def stream(self, reply):
        frame = "{}\n" if self.path == "/api/chat" else "data: {}\n\n"
        parts = [
            each
            if callable(each) or isinstance(each, bytes)
            else frame.format(each if isinstance(each, str) else json.dumps(each)).encode()
            for each in reply.events
        ]
        missing = 0 if reply.then == "close" else 1000
        length = sum(len(part) for part in parts if not callable(part))
        self.send(200, "", {"Content-Type": "text/event-stream"}, length + missing)
        for part in parts:
            part() if callable(part) else self.wfile.write(part)
        if reply.then == "stall":
            self.server.closing.wait(60)
        self.close_connection = bool(missing)

    def send(self, status, text, headers=None, missing=0):
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | (headers or {})).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(text.encode()) + missing))
        self.end_headers()
        self.wfile.write(text.encode())
