import json
import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["./no/such/model"], "check the spelling"),
        (["{folder}"], "Choose another model"),
        (["--port", "{taken}"], "choose another --port"),
        (["{tiny}", "--step-time", "1", "--max-seq-len", "500", "--kv-cache-tokens", "64"], "raise --kv-cache-tokens"),
        (["{tiny}", "--step-time", "1", "--chat-template", "missing.jinja"], "--chat-template must name"),
        (["{tiny}", "--step-time", "1", "--chat-template", "{folder}/cut.jinja"], "endfor"),
        (["--api-key", " "], "A key is empty"),
    ],
)
def test_a_start_that_cannot_succeed_ends_in_one_line_of_advice(flags, advice, tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    (tmp_path / "cut.jinja").write_text("{% for message in messages %}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = [flag.format(folder=tmp_path, taken=taken.getsockname()[1], tiny=tiny_model) for flag in flags]
        command = [sys.executable, "-m", "inflight", "serve", *given, *([] if "--port" in given else ["--port", "0"])]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = ran.stderr.splitlines()
    assert ran.returncode == 1 and advice in line
