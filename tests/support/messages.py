"""A stand-in for the Messages endpoint, on loopback. It streams scripted replies, and keeps the requests."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

_ids = count()


def text(words):
    return {"type": "text", "text": words}


def use(name, **arguments):
    return {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": arguments}


def _block_events(index, block):
    match block:
        case {"type": "tool_use", "input": arguments}:
            empty, whole = {"input": {}}, arguments if isinstance(arguments, str) else json.dumps(arguments)
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in (whole[:9], whole[9:])]
        case {"type": "thinking", "thinking": words, "signature": signature}:
            empty = {"thinking": "", "signature": ""}
            deltas = [
                {"type": "thinking_delta", "thinking": words},
                {"type": "signature_delta", "signature": signature},
            ]
        case {"text": words}:
            empty, deltas = (
                {"text": ""},
                [{"type": "text_delta", "text": part} for part in (words[:4], words[4:])],
            )
    yield {"type": "content_block_start", "index": index, "content_block": block | empty}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def reply(*blocks, stop=None, details=None, cached=0):
    """The events of a whole reply, which counts 100 tokens in and 10 out."""
    usage = {"input_tokens": 100, "output_tokens": 1, "cache_read_input_tokens": cached}
    message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": "stand-in"}
    stop = stop or ("tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn")
    delta = {"stop_reason": stop, "stop_sequence": None, "stop_details": details}
    return [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": usage}},
        *(event for index, block in enumerate(blocks) for event in _block_events(index, block)),
        {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]


def error(kind, message=None):
    return {"type": "error", "error": {"type": kind, "message": message or f"Scripted {kind}."}}


def _protocol_fault(messages):
    """What the API refuses: a blank text, a call without its result next, and a reply at the end."""

    def named(message, key):
        blocks = message["content"]
        return [] if isinstance(blocks, str) else [block[key] for block in blocks if key in block]

    pairs = zip([{"content": ""}, *messages], messages, strict=False)
    unanswered = any(named(earlier, "id") != named(later, "tool_use_id") for earlier, later in pairs)
    is_blank = any(not words.strip() for message in messages for words in named(message, "text"))
    return is_blank or unanswered or messages[0]["role"] != "user" or messages[-1]["role"] != "user"


class Endpoint(ThreadingHTTPServer):
    """Each item of `script` answers a request: events, `(status, error)`, or a function that gives either."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        is_wrong = not self.path.startswith("/v1/messages") or _protocol_fault(request["messages"])
        answer = (400, error("invalid_request_error")) if is_wrong else self.server.script.pop(0)
        answer = answer() if callable(answer) else answer
        if isinstance(answer, tuple):
            status, kind, body = answer[0], "application/json", json.dumps(answer[1])
        else:
            events = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in answer)
            status, kind, body = 200, "text/event-stream", "".join(events)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass
