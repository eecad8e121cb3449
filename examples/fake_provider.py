"""Answers like OpenAI's chat API on this machine, so that you can follow the guides with no key.

Start it with `python fake_provider.py`. Every call uses 1,000 input tokens and 100 output tokens.
"""

import json
import sys
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = {"role": "assistant", "content": "Hello from the fake provider."}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/chat/completions" or request.get("stream"):
            message = "The fake provider answers only /v1/chat/completions, without streaming."
            return self.send_json(404, {"error": {"message": message}})
        completion = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "choices": [{"index": 0, "message": ANSWER, "finish_reason": "stop"}],
            "usage": USAGE,
        }
        return self.send_json(200, completion)

    def log_message(self, *_):
        """Stay quiet, since the guides run this in the same terminal."""

    def send_json(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


port = int(sys.argv[1]) if sys.argv[1:] else 4199
with ThreadingHTTPServer(("127.0.0.1", port), ChatHandler) as server:
    print(f"The fake provider is at http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
