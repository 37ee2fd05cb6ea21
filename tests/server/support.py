"""A real `inflight serve` process, and ways to talk to it."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "A forecast.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
ENDLESS = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True}


def saying(text):
    """Options that make any model say `text`, cut into tokens at random."""
    return {"structured_outputs": {"choice": [text]}}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def sign_in(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def events_of(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line, parse_constant=refuse) for line in lines]


def read_to_end(connection):
    received = b""
    while data := connection.recv(1 << 16):
        received += data
    return received


class Server:
    def __init__(self, model, *flags, key=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log, self._step_log = Path(self._folder.name, "log"), Path(self._folder.name, "steps.jsonl")
        command = [sys.executable, "-m", "inflight", "serve", model, "--port", 0, "--step-log", self._step_log, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        self.model, self.key = str(model), key

    def __enter__(self):
        try:
            wait_for(lambda: "/v1\n" in self.log() or self.process.poll() is not None, 300)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.process.kill()
            raise
        self.port = int(re.search(r":(\d+)/v1", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=self.url + "/v1", api_key=self.key or "none", max_retries=0)
        self.engine = psutil.Process(self.process.pid).children()[0]  # unless it has replicas
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.process.kill()
        self.process.wait()
        log = self.log()
        self._folder.cleanup()
        assert "Traceback" not in log, log

    def log(self):
        return self._log.read_text()

    def peak_memory(self, pid=None):
        """Of the frontend, by default."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid or self.process.pid}/status").read_text())[1]) << 10

    def steps(self):
        return [json.loads(line) for line in self._step_log.read_text().split("\n")[:-1]]

    def logged(self, kind):
        return [event for line in self.steps() for event in line.get(kind, ())]

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, path, **body):
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        return events_of(reply.text)

    def saying_despite_tools(self, text, **body):
        """With tools, a grammar also admits calls: this adds a seed under which the model says `text` all the same."""
        for seed in range(50):
            (choice,) = self.post(CHAT, seed=seed, logprobs=True, max_tokens=300, **saying(text), **body)["choices"]
            if b"".join(bytes(each["bytes"]) for each in choice["logprobs"]["content"]) == text.encode():
                return {"seed": seed, **saying(text)}
        raise AssertionError("the model never said it")

    def refusal(self, path, status=400, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text[:500]
        assert reply.json()["error"].keys() - {"message", "type"} == (set() if MESSAGES in path else {"param", "code"})
        return reply.json()["error"]

    def send(self, path, receive_buffer=None, request_id="", **body):
        """A socket on which a request has been sent, and nothing read."""
        connection = socket.socket()
        connection.settimeout(60)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
        connection.sendall(
            f"{head}X-Request-Id: {request_id}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.M)[1])

    def wait_until(self, running, waiting=0):
        counts = "vllm:num_requests_running", "vllm:num_requests_waiting"
        wait_for(lambda: tuple(map(self.metric, counts)) == (running, waiting))

    def wait_until_idle(self):
        self.wait_until(running=0)
        assert self.metric("inflight_kv_cache_blocks_used") == 0


def joined(chunks):
    """The choices of an answer, or of a stream's chunks, in one form for both and for both routes."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(part["index"], {"text": "", "reasoning": "", "calls": [], "logprobs": {}})
        assert not choice.get("finish_reason")
        choice["finish_reason"] = part["finish_reason"]
        message = part.get("delta") or part.get("message") or {}
        choice["text"] += part.get("text") or message.get("content") or ""
        choice["reasoning"] += message.get("reasoning", "")
        for call in message.get("tool_calls", ()):
            name, arguments = (call["function"]["name"], "") if "id" in call else choice["calls"].pop()
            assert call.get("index", len(choice["calls"])) == len(choice["calls"])
            choice["calls"].append((name, arguments + call["function"]["arguments"]))
        for column, values in (part["logprobs"] or {}).items():
            choice["logprobs"].setdefault(column, []).extend(values)
    return [choices[index] for index in sorted(choices)]
