import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import save_tiny_model

# Triton reads this when it is first imported, which transformers may do before any test chooses a backend.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these tests are of the CPU; `inflight check` tests a GPU


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter spends half of its time on two things that change no result."""
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, for an assertion that it then skips.
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    builder.options = replace(builder.options, sanitize_overflow=False)

    # At each call within a kernel it patches the callee's `tl` module. For our functions the launch has done that.
    def call_unpatched(self, *arguments, **named):
        is_ours = self.fn.__module__.startswith("inflight.")
        return self.rewrite()(*arguments, **named) if is_ours else call(self, *arguments, **named)

    interpreter.InterpretedFunction.__call__ = call_unpatched


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with 300 tokens and no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    """The same, with the real model's tokenizer and chat template, and a window of 2,048."""
    folder = tmp_path_factory.mktemp("tiny-chat")
    save_tiny_model(folder, tokenizer=True, max_position_embeddings=2048, tie_word_embeddings=True)
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", errors.append)
        yield page
    assert not errors
