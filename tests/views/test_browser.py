"""The widgets in a real JupyterLab, which this test starts on the loopback address."""

import json
import os
import re
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
SECONDS = 90
NOTEBOOKS = {
    "lesson.ipynb": 'from gpt2lab import views\nviews.compare("matmul", ["tiled", "padded", "swizzled"])',
    "generate.ipynb": 'import gpt2lab\nfrom gpt2lab import views\nviews.Playground(gpt2lab.load("gpt2", "cpu"))',
    "listings.ipynb": """
from gpt2lab import views
%load_ext gpt2lab
display(views.source("gelu/naive.cu"))
get_ipython().run_cell_magic("kernel", "gelu --like naive", "not CUDA")
""",
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The address of a notebook, by its name. The server has its own settings and a token."""
    folder = tmp_path_factory.mktemp("lab")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    for name, code in NOTEBOOKS.items():
        nbformat.write(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), folder / name
        )
    themes = folder / ".state/lab/user-settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
    themes.parent.mkdir(parents=True)
    themes.write_text('{"adaptive-theme": true}')  # so that a page's colour scheme chooses the theme
    token = secrets.token_hex()
    private = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = {**os.environ, **dict.fromkeys(private, str(folder / ".state")), "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (folder / "log.txt").open("w") as log:
        server = subprocess.Popen(command + offline, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        port = wait_for_port(server, folder)
        yield lambda name: f"http://127.0.0.1:{port}/lab/workspaces/{Path(name).stem}/tree/{name}?token={token}"
    finally:
        server.terminate()  # which stops its kernels
        server.wait(SECONDS)


def wait_for_port(server, folder):
    deadline = time.monotonic() + SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in (folder / "log.txt").read_text():
            return json.loads((folder / ".state" / f"jpserver-{server.pid}.json").read_text())["port"]
        time.sleep(0.2)
    pytest.fail(f"JupyterLab did not start:\n{(folder / 'log.txt').read_text()}")


@pytest.fixture
def page():
    playwright.expect.set_options(timeout=1000 * SECONDS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        page.set_default_timeout(1000 * SECONDS)
        yield page
        browser.close()


def run_first_cell(page, address):
    page.goto(address)
    playwright.expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    page.locator(".jp-Notebook .cm-content").first.click()
    page.keyboard.press("Control+Enter")


def test_a_click_on_a_toggle_changes_the_plot(lab, page):
    run_first_cell(page, lab("lesson.ipynb"))
    names = page.locator(".jp-OutputArea .ytick text")
    playwright.expect(names).to_have_text(["tiled", "padded", "swizzled"], use_inner_text=False)
    page.locator(".jp-OutputArea").get_by_role("button", name="padded").click()
    playwright.expect(names).to_have_text(["tiled", "swizzled"])
    page.get_by_label("Traffic").select_option("DRAM bytes")
    playwright.expect(page.locator(".jp-OutputArea .x2title")).to_have_text("Bytes moved; some writes stay in L2")


def test_listings_and_verdicts_are_legible_in_the_dark_theme(lab, page):
    page.emulate_media(color_scheme="dark")
    run_first_cell(page, lab("listings.ipynb"))
    playwright.expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    texts = page.locator(".jp-RenderedHTML pre")
    playwright.expect(texts).to_have_count(2)
    for text in texts.all():
        ink, paper = (brightness(text, name) for name in ("color", "backgroundColor"))
        assert abs(ink - paper) > 150


def brightness(element, name):
    """Of a colour in its style, from 0 to 255."""
    colour = element.evaluate("(element, name) => getComputedStyle(element)[name]", name)
    return statistics.mean(map(int, re.findall(r"\d+", colour)[:3]))


def test_a_generation_streams(lab, page):
    run_first_cell(page, lab("generate.ipynb"))
    page.locator(".jp-OutputArea").get_by_role("button", name="Generate").click()
    transcript = page.locator(".jp-OutputArea .widget-html-content", has_text="lighthouse")
    status = page.locator(".jp-OutputArea [role=status]")
    seen, deadline = set(), time.monotonic() + SECONDS
    while "Done" not in status.inner_text() and time.monotonic() < deadline:
        seen.add(transcript.inner_text())
        page.wait_for_timeout(100)
    assert "Done" in status.inner_text()
    assert len(seen) > 3  # it grew piece by piece
    playwright.expect(page.locator(".jp-OutputArea .gtitle")).to_contain_text("recompute")
