import shlex

import pytest
from typer.testing import CliRunner

from inflight.cli.main import app

FILES = {
    "load.jsonl": '{"prompt_tokens": 4, "output_tokens": 3}\n' * 8,
    "capped.jsonl": '{"prompt": [5, 6], "max_tokens": 3}\n',
    "chat.jsonl": '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}\n',
    "mine.py": "import inflight\nclass Mine(inflight.Policy):\n    def order(self, request):\n        return 1 / 0\n",
}


@pytest.fixture
def inflight(tmp_path, monkeypatch):
    """Runs a command line in a folder that holds FILES."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return lambda line: CliRunner().invoke(app, shlex.split(line))
