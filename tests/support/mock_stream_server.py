"""A loopback server that streams a stand-in's words, with faults to order."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from operator import eq
from time import sleep

VOCAB_SIZE = 8192
USES_A_STEP = {"resident": 5, "fetch": 2, "cpu": 1, "stream": 0}


class MockServer(ThreadingHTTPServer):
    """`edit` changes a reply's words. Requests with a 256-token prompt decode in groups of `together`."""

    request_queue_size = 1024

    def __init__(self, edit=list, together=1, longest_prompt=10_000, ending=True, metrics=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.edit, self.longest_prompt, self.ending, self.metrics = edit, longest_prompt, ending, metrics
        self.barrier = threading.Barrier(together, timeout=30)
        self.requests = []
        self.scrapes = 0
        self.cached = self._shared_with_earlier
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def _shared_with_earlier(self, prompt):
        earlier = [request["prompt"] for request in self.requests if request["prompt"] is not prompt]
        return max((sum(takewhile(bool, map(eq, prompt, other))) for other in earlier), default=0)

    def __exit__(self, *_):
        self.shutdown()
        self.barrier.abort()
        self.server_close()


def metrics_text(steps):
    """After `steps` steps of 4 ms, 3 of them in expert layers."""
    lines = [f'rimuru:steps_total{{model_name="a, \\"b\\""}} {steps}', 'rimuru:pool_bytes{holder="kv"} 4096']
    lines += [f'rimuru:expert_uses_total{{lane="{lane}"}} {n * steps}' for lane, n in USES_A_STEP.items()]
    lines.append(f'rimuru:pool_bytes{{holder="prefix"}} {1024 * steps}')
    for part, ms in {"step": 4, "experts": 3, "bus": 2, "cpu": 1}.items():
        lines.append(f'rimuru:busy_seconds_total{{model_name="m",part="{part}"}} {ms * steps / 1000}')
    return "\n".join(lines) + "\n"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/v1/models":
            self._answer(200, '{"data": [{"id": "served"}]}')
        elif self.path == "/metrics" and self.server.metrics:
            self.server.scrapes += 1
            self._answer(200, metrics_text(10 * self.server.scrapes))
        else:
            self._answer(404, "")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if len(request["prompt"]) > self.server.longest_prompt:
            self._answer(400, '{"error": {"message": "the prompt is too long"}}')
            return
        with suppress(ConnectionError, threading.BrokenBarrierError):
            self._stream(request["prompt"], request["max_tokens"])

    def _stream(self, prompt, count):
        self._answer(200, ": keep-alive\r\n\r\n")
        words = self.server.edit([f" t{(prompt[-1] + 1 + n) % VOCAB_SIZE}" for n in range(count)])
        for index, text in enumerate(words):
            self._event(json.dumps({"choices": [{"text": text}], "usage": None}))
            if len(prompt) == 256:
                if index == 0:
                    self.server.barrier.wait()
                sleep(0.002 if count > 256 else 0.2 if index == 0 and count > 8 else 0)
        if self.server.ending:
            usage = {
                "completion_tokens": count,
                "prompt_tokens_details": {"cached_tokens": self.server.cached(prompt)},
            }
            self._event(json.dumps({"choices": [], "usage": usage}))
            self._event("[DONE]")

    def _event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())
