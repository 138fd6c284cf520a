"""The widgets in a real JupyterLab, which this test starts on the loopback address."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.views import on_screen

nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
SECONDS = 90
START = "import gpt2lab\nfrom gpt2lab import views\n"
PLAYGROUND = START + 'views.Playground(gpt2lab.load("gpt2", "cpu"), max_new_tokens={})'
GALLERY = """
tiled, padded = (gpt2lab.variant("matmul", name) for name in ("tiled", "padded"))
model = gpt2lab.load("gpt2", "cpu")
display(views.diff(padded), views.hot_lines(tiled), views.source("megakernel/mailbox.cuh"), views.ladder())
display(views.switchboard(model, "fastest"), views.switchboard(model, gelu="vector", fuse=True))
display(views.compare("gelu", ["naive", "vector"]), views.Playground(model))
display(views.attention_mask(window=64), views.plot_estimate(gpt2lab.estimate(tiled, gpu="T4")))
for source in "not CUDA", gpt2lab.variant("gelu", "naive").source:
    get_ipython().run_cell_magic("kernel", "gelu --like naive", source)
print("All shown")
"""
NOTEBOOKS = {
    "lesson.ipynb": START + 'views.compare("matmul", ["tiled", "padded", "swizzled"])',
    "generate.ipynb": PLAYGROUND.format(12),
    "long.ipynb": PLAYGROUND.format(1000),
    "gallery.ipynb": START + GALLERY,
    "listing.ipynb": START + 'views.source(gpt2lab.variant("attention", "flash"))',
    "starter.ipynb": "%kernel gelu --like naive",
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
    (folder / ".state/profile_default").mkdir()
    (folder / ".state/profile_default/ipython_config.py").write_text('c.InteractiveShellApp.extensions = ["gpt2lab"]')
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
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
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
    playwright.expect(page.locator(".jp-OutputArea .x2title")).to_have_text("Bytes read from DRAM")


def test_each_kind_of_view_is_legible_and_in_its_place_in_both_themes(lab, page):
    run_first_cell(page, lab("gallery.ipynb"))
    outputs = page.locator(".jp-Cell-outputArea").first
    playwright.expect(outputs).to_contain_text("All shown")
    playwright.expect(outputs.get_by_role("alert")).to_contain_text("conflicts")
    playwright.expect(outputs.locator(".gpt2lab-live .gtitle")).to_have_count(5)
    playwright.expect(outputs.locator(".gpt2lab-stand-in:visible")).to_have_count(0)
    for scheme in "dark", "light":
        page.emulate_media(color_scheme=scheme)
        playwright.expect(page.locator("body")).to_have_attribute("data-jp-theme-light", str(scheme == "light").lower())
        playwright.expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        assert outputs.evaluate(on_screen.FAINT, 4.5) == []
        assert outputs.evaluate(on_screen.MISPLACED) == []


def test_a_kernels_longest_lines_fit_their_listing(lab, page):
    run_first_cell(page, lab("listing.ipynb"))
    outputs = page.locator(".jp-Cell-outputArea").first
    playwright.expect(outputs).to_contain_text("attention/flash")
    assert outputs.evaluate(on_screen.WRAPS) == 1


def test_a_starter_takes_the_place_of_its_magic(lab, page):
    run_first_cell(page, lab("starter.ipynb"))
    playwright.expect(page.locator(".jp-Notebook .cm-content")).to_contain_text(["%%kernel gelu --like naive"])
    assert page.locator(".jp-Notebook .jp-Cell").count() == 1


def test_an_interrupt_stops_a_generation_and_so_does_its_cell(lab, page):
    run_first_cell(page, lab("long.ipynb"))
    status = page.locator(".jp-OutputArea [role=status]")
    for command, outcome in ("Interrupt Kernel", "Stopped."), (None, "Press Generate."):
        page.locator(".jp-OutputArea").get_by_role("button", name="Generate").click()
        playwright.expect(status).to_have_text("Generating...")
        playwright.expect(page.locator(".jp-OutputArea")).to_contain_text([" new, first after"])
        if command:
            choose(page, "Kernel", command)
        else:
            choose(page, "Run", "Run All Cells")
        playwright.expect(status).to_have_text(outcome)


def choose(page, menu, command):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu-itemLabel").get_by_text(command, exact=True).click()


def test_a_generation_streams_outlives_a_reload_and_then_asks_to_be_run(lab, page):
    run_first_cell(page, lab("generate.ipynb"))
    page.locator(".jp-OutputArea").get_by_role("button", name="Generate").click()
    transcript = page.locator(".jp-OutputArea .widget-html-content", has_text="lighthouse")
    status = page.locator(".jp-OutputArea [role=status]")
    seen, deadline = set(), time.monotonic() + SECONDS
    while "Done" not in status.inner_text() and time.monotonic() < deadline:
        seen.add(transcript.inner_text())
        page.wait_for_timeout(100)
    assert "Done" in status.inner_text()
    assert len(seen) > 2  # it grew piece by piece
    playwright.expect(page.locator(".jp-OutputArea .gtitle")).to_contain_text("recompute")

    choose(page, "File", "Save Notebook")
    playwright.expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    page.reload()
    playwright.expect(page.locator(".jp-OutputArea .gtitle")).to_contain_text("recompute")
    playwright.expect(page.locator(".jp-OutputArea .scatterlayer .trace")).to_have_count(2)

    choose(page, "Kernel", "Shut Down Kernel")
    playwright.expect(page.locator("#jp-main-statusbar")).to_contain_text("No Kernel")
    page.reload()
    playwright.expect(page.get_by_text("Run this cell to see them")).to_be_visible()
    error = page.get_by_text("model not found")
    playwright.expect(error).to_have_count(1)
    playwright.expect(error).to_be_hidden()
