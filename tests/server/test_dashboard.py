"""The dashboard, in a real browser."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.server.support import COMPLETIONS, ENDLESS, Server, sign_in, wait_for
from tests.support import MODEL

PROXY = """daemon off; master_process off; pid pid; events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{ listen 127.0.0.1:{port}; location /llm/ {{ proxy_pass {url}/; proxy_set_header Host $http_host; }} }}
}}"""


@contextmanager
def behind_nginx(server, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(PROXY.format(port=port, url=server.url))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "log"]) as proxy:
        try:
            wait_for((folder / "pid").exists)
            yield f"http://127.0.0.1:{port}/llm"
        finally:
            proxy.kill()


def switch(page, policy):
    page.select_option("#policy", policy)
    with page.expect_response("**/admin/scheduler"):
        page.click("text=Switch")


def test_it_shows_the_steps_the_queue_and_its_cause_with_no_outside_assets(page, paced):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    paced.post(COMPLETIONS, prompt="Hello", max_tokens=3)
    page.goto(paced.url + "/dashboard")
    expect(page.locator("#mix rect[fill*=context]").first).to_be_attached()
    expect(page.locator("#tpot_ms circle").first).to_be_attached()
    streams = [paced.send(COMPLETIONS, **ENDLESS) for _ in range(4)]
    expect(page.locator("#tiles")).to_contain_text("2 of 2")
    expect(page.locator("#queue rect[fill*=batch_size]").first).to_be_attached()
    for stream in streams:
        stream.close()
    paced.wait_until_idle()
    assert {url.removeprefix(paced.url) for url in fetched} == {"/dashboard", "/dashboard/data"}


def test_it_asks_for_a_key_and_only_the_admins_switches_the_policy(page, keyed):
    def policy():
        return keyed.http.get("/admin/scheduler").json()["policy"]

    before = policy()
    assert page.goto(keyed.url + "/dashboard").status == 401
    expect(page.locator("#problem")).to_contain_text("needs a valid key")
    expect(page.locator("#model")).to_be_empty()
    for wrong in ("secret-none", "“secret-one”"):
        sign_in(page, wrong)
        expect(page.locator("#signed")).to_have_text("That key is not valid.")
        sign_in(page, "secret-one")
        expect(page.locator("#signed")).to_have_text("Signed in.")
    expect(page.locator("#notices")).to_have_text("")
    switch(page, "prefill-first")
    expect(page.locator("#outcome")).to_contain_text("--admin-key")
    expect(page.locator("#policy")).to_have_value(before)
    assert policy() == before
    sign_in(page, "secret-admin")
    expect(page.locator("#outcome")).to_be_empty()
    for name in ("prefill-first", before):
        expect(page.locator("#policy option[selected]")).to_have_text(policy())
        switch(page, name)
        assert policy() == name


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on PATH")
def test_behind_a_proxy_it_counts_what_clients_got_and_says_when_its_figures_are_old(page, tmp_path):
    def outputs():
        return sum(step["output"] for step in server.http.get("/dashboard/data").json()["steps"])

    def is_stale(words):
        expect(page.locator("#problem")).to_contain_text(words)
        expect(page.locator("#problem")).to_be_in_viewport()
        expect(page.locator("main")).to_have_css("opacity", "0.35")

    flags = "--step-time", 0.001, "--target-ttft-ms", 250, "--speculate", "ngram", "--acceptance-rate", 0.5
    limits = "--max-batch-size", 1, "--max-queue-size", 1
    with Server(MODEL, *flags, *limits) as server, behind_nginx(server, tmp_path) as url:
        replies = [server.post(COMPLETIONS, prompt="a b a b a b a", max_tokens=n, ignore_eos=True) for n in (1, 1, 60)]
        assert outputs() == sum(each["usage"]["completion_tokens"] for each in replies) == 62
        assert server.metric("inflight_draft_tokens_total")
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(url + "/dashboard")
        expect(page.locator("#model")).to_contain_text("on a cost model")
        expect(page.locator("#model")).to_contain_text("TTFT target 250 ms")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        switch(page, "mlfq")
        expect(page.locator("#policy option[selected]")).to_have_text("mlfq")
        switch(page, "fcfs")
        with server.send(COMPLETIONS, **ENDLESS), server.send(COMPLETIONS, **ENDLESS):
            server.wait_until(running=1, waiting=1)
            server.refusal(COMPLETIONS, 429, prompt="Hello")
        expect(page.locator("#tiles")).to_contain_text("1refused")
        page.mouse.wheel(0, 2000)
        server.engine.suspend()
        is_stale("the last that it gave")
        server.engine.resume()
        expect(page.locator("main")).to_have_css("opacity", "1")
        server.process.kill()
        is_stale("status 502")
