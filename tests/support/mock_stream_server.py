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


class TextServer(MockServer):
    """Another maker's server: it takes text alone, and says no more than OpenAI's API demands.

    Requests whose prompt has `crowd_prompt` words are answered only once `together` of them are open.
    """

    def __init__(self, key=None, usage=True, strict=False, longest_reply=None, crowd_prompt=None, **faults):
        self.key, self.usage, self.strict = key, usage, strict
        self.longest_reply, self.crowd_prompt = longest_reply, crowd_prompt
        self.open = 0
        self.lock = threading.Lock()
        super().__init__(**{"metrics": False} | faults)
        self.RequestHandlerClass = _TextHandler


class _TextHandler(_Handler):
    def do_GET(self):
        if self._turned_away():
            return
        if self.path == "/v1/models":
            self._answer(200, '{"data": [{"id": "other"}, {"id": "llama3:8b"}]}')
        elif self.server.metrics:
            self._answer(200, self.server.metrics(self.server))
        else:
            self._answer(200, "<html>Any other path gets the home page</html>")

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self._turned_away():
            return
        chat = self.path == "/v1/chat/completions"
        words = (request["messages"][0]["content"] if chat else request["prompt"]).split()
        with server.lock:
            server.requests.append(request | {"words": words, "among": server.open})
        if server.strict and "ignore_eos" in request:
            self._answer(422, '{"error": "unknown field ignore_eos"}')
        elif len(words) > server.longest_prompt:
            self._answer(400, '{"error": {"message": "the prompt is too long"}}')
        else:
            with suppress(ConnectionError, threading.BrokenBarrierError):
                self._reply(words, request["max_tokens"], chat)

    def _turned_away(self):
        given = self.headers["Authorization"]
        if refused := self.server.key and given != f"Bearer {self.server.key}":
            self._answer(401, f"{given} is not our key")
        return refused

    def _reply(self, words, most, chat):
        server = self.server
        count = min(most, server.longest_reply or most)
        with server.lock:
            server.open += 1
        if len(words) == server.crowd_prompt:
            server.barrier.wait()
        self._answer(200, "")
        last = int(words[-1][1:]) if words[-1][1:].isdigit() else 0
        texts = server.edit([f" t{(last + 1 + n) % VOCAB_SIZE}" for n in range(count)])
        for text in ("", "".join(texts[:1]), "".join(texts[1:])):
            self._event(json.dumps({"choices": [{"delta": {"content": text}} if chat else {"text": text}]}))
        with server.lock:
            server.open -= 1
        if server.ending:
            usage = {"prompt_tokens": len(words), "completion_tokens": count} if server.usage else None
            reason = "length" if count == most else "stop"
            self._event(json.dumps({"choices": [{"finish_reason": reason}], "usage": usage}))
