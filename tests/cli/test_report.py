import csv
import html
import json
import os
import re
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

import gpt2lab
from gpt2lab.cli import figures
from gpt2lab.files import DATA
from gpt2lab.measure.comparison import agreement
from gpt2lab.measure.recorded.evidence import exhibits
from gpt2lab.measure.recorded.recorder import record
from tests.measure.fake_gpu import FakeGpu, fake_gpu, folders, recorder

__all__ = ["fake_gpu", "folders", "recorder"]

pytest.importorskip("plotly")
mistune = pytest.importorskip("mistune")
BeautifulSoup = pytest.importorskip("bs4").BeautifulSoup

from gpt2lab.report import chromium, writer  # noqa: E402
from gpt2lab.report.document import Heading, Table, code, comma_separated, html_page, markdown  # noqa: E402

needs_chromium = pytest.mark.skipif(not any(map(shutil.which, chromium._NAMES)), reason="needs Chromium")

ODD = '=1+1 </script><u id="odd">a</u> | `b` *c* [d](e) $f$ &amp; \\'
SECTIONS = ["Baseline against final", "The machine", "Interactions", "Correctness", "How to reproduce it"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The content of a whole recording of made-up times."""
    with pytest.MonkeyPatch.context() as patch:
        FakeGpu(patch).compile_nothing()
        return record(tmp_path_factory.mktemp("recording"), progress=False).path.read_text()


@pytest.fixture
def recording(whole, folders, tmp_path, monkeypatch):
    """Installs that recording, after `change` has edited it."""

    def install(change=lambda content: None):
        content = json.loads(whole)
        change(content)
        folders.shipped.mkdir(exist_ok=True)
        (folders.shipped / "card.json").write_text(json.dumps(content))

    monkeypatch.chdir(tmp_path)
    install()
    return install


@pytest.fixture(autouse=True)
def quick_stills(request, monkeypatch):
    """A page's stills take seconds to draw, so only the tests that ask for it find a browser."""
    if "browser" not in request.fixturenames:
        monkeypatch.setattr(chromium, "_NAMES", ("no-such-browser",))


@pytest.fixture
def browser():
    """Whichever is on PATH."""


@pytest.fixture
def no_browser_work(monkeypatch):
    monkeypatch.setattr(writer, "find_chromium", lambda: "chromium")
    monkeypatch.setattr(writer, "draw", lambda pictures: {picture.name: "<svg/>" for picture in pictures})


def odd_names(content):
    content["gpu"] = content["driver"] = ODD
    for entry in content["entries"]:
        if entry["kind"] == "sweep":
            entry["data"]["variant"] = ODD
            entry["data"]["rows"][0] = {"settings": entry["data"]["rows"][0]["settings"], "failure": f"why {ODD}"}
        elif entry["kind"] == "timeline":
            entry["data"]["spans"][0]["label"] = ODD
        elif entry["kind"] == "ablation":
            entry["data"]["alone"][0]["changes"] = {"matmul": ODD}
            entry["data"]["pairs"][0]["first"] = {"matmul": ODD}
            entry["data"]["removed"][0] = {"changes": {"matmul": "naive"}, "failure": ODD}


def page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def rendered(text):
    return BeautifulSoup(mistune.create_markdown(escape=False, plugins=["table", "url"])(text), "html.parser")


def texts(soup, tag):
    return [each.text for each in soup.find_all(tag)]


def test_the_page_has_every_section_and_loads_nothing(cli, recording, tmp_path):
    assert cli("report")[:2] == (0, "Wrote report.html\n")
    soup = page(tmp_path / "report.html")
    assert set(SECTIONS) <= set(texts(soup, "h2"))
    assert {each.title.replace("`", "") for each in exhibits()} <= set(texts(soup, "h3"))
    assert {f"{each.op}/{each.name}" for each in gpt2lab.variants()} <= set(texts(soup, "td"))
    assert {"Fake H100", "990", "10.0", "99.0"} <= set(texts(soup, "td"))
    assert "Stale" not in texts(soup, "th") and "not recorded" not in texts(soup, "td")
    assert len(soup.find_all("figure")) > 8
    assert not soup.select("[src], link") and all(link["href"].startswith("#") for link in soup.find_all("a"))


def test_with_no_scripts_a_figure_is_a_still_or_says_how_to_see_it(cli, recording, tmp_path, monkeypatch):
    cli("report", "words.html")
    assert all("Trust HTML" in each.noscript.text for each in page(tmp_path / "words.html").find_all("figure"))
    monkeypatch.setattr(writer, "draw", lambda pictures: {picture.name: "<svg/>" for picture in pictures})
    cli("report", "stills.html")
    assert all(each.noscript.img for each in page(tmp_path / "stills.html").find_all("figure"))


def test_the_shipped_recording_fills_every_section(cli, tmp_path):
    shipped = min((DATA / "recordings").glob("*.json"))
    assert cli("report", tmp_path / "report.html", "--recording", shipped).status == 0
    assert not [text for text in texts(page(tmp_path / "report.html"), "p") if text.startswith("The recording lacks")]


def test_stale_figures_are_marked_where_they_stand(cli, recording, tmp_path):
    def age(content):
        for entry in content["entries"]:
            if entry["key"].startswith("matmul/tiled"):
                entry["fingerprint"] = {"architecture": "sm_90a", "source": "earlier"}

    recording(age)
    cli("report")
    soup = page(tmp_path / "report.html")
    marked = {row.td.text for row in soup.select("tbody tr") if "stale" in row.text}
    assert marked == {"tiled", "matmul/tiled"}
    assert any("are stale" in text for text in texts(soup, "p")[:3])


@pytest.mark.parametrize("kept", ["ceilings", "ablation", "benchmark", "sweep"])
def test_a_partial_recording_says_what_it_lacks(cli, recording, tmp_path, kept):
    recording(lambda content: content.update(entries=[each for each in content["entries"] if each["kind"] == kept]))
    assert cli("report").status == 0
    soup = page(tmp_path / "report.html")
    assert set(SECTIONS) <= set(texts(soup, "h2"))
    assert any(text.startswith("The recording lacks") for text in texts(soup, "p"))


def test_names_stay_text_in_html(cli, recording, tmp_path):
    recording(odd_names)
    assert cli("report").status == 0
    soup = page(tmp_path / "report.html")
    assert not soup.find("u")
    assert ODD in soup.title.text and {ODD, f"matmul={ODD}", f"matmul/{ODD}", f"why {ODD}"} <= set(texts(soup, "td"))


@needs_chromium
@pytest.mark.usefixtures("browser")
def test_markdown_has_its_figures_and_tables_and_names_stay_text_in_all_three(cli, recording, tmp_path):
    recording(odd_names)
    files = cli("report", "my (1).md", "--json").json["files"]
    soup = rendered((tmp_path / "my (1).md").read_text(encoding="utf-8"))
    assert not soup.find("u") and not soup.find("em")
    assert {ODD, f"matmul={ODD}"} <= set(texts(soup, "td"))
    linked = [unquote(each.get("src") or each["href"]) for each in soup.select("img, a")]
    assert sorted(linked) == sorted(files[1:]) and len(soup.select("a")) == len(soup.select("table"))

    for file in files[1:]:
        if file.endswith(".svg"):
            assert ODD in "".join(ElementTree.parse(file).getroot().itertext()), file
    with (tmp_path / "my (1)-files" / "machine.csv").open(newline="") as file:
        assert ["GPU", f"'{ODD}"] in list(csv.reader(file))


@needs_chromium
@pytest.mark.usefixtures("browser")
@pytest.mark.slow
def test_a_pdf_has_pages(cli, recording, tmp_path):
    assert cli("report", "report.pdf").status == 0
    content = (tmp_path / "report.pdf").read_bytes()
    assert content.startswith(b"%PDF") and len(re.findall(rb"/Type /Page\b", content)) > 8


@pytest.mark.parametrize("text", [ODD, "one\n\n# two", "_a_ __b__", "a://b.c www.b.c", "-x", "a\\|b"])
def test_any_text_is_one_cell(text):
    table = Table("any", [{"Text": text, "Name": code(text), "Time": "-1,234.5"}])
    soup = rendered(markdown(table).replace("<br>", "&#10;"))
    assert texts(soup, "td") == [text, text, "-1,234.5"] and not soup.select("td > :not(code)")
    safe = f"'{text}" if text[0] in "=-" else text
    assert list(csv.reader(comma_separated(table).splitlines(keepends=True)))[1] == [safe, safe, "-1234.5"]


def test_edits_are_replaced_only_with_force(cli, recording, no_browser_work, tmp_path):
    cli("report", "notes.md")
    notes, own = tmp_path / "notes.md", tmp_path / "notes-files" / "own.png"
    notes.write_text("mine")
    own.write_text("mine")
    status, _, error = cli("report", "notes.md")
    assert status == 2 and "--force" in error and notes.read_text() == "mine"
    notes.rename("moved.md")
    assert "notes-files exists" in cli("report", "notes.md").err
    assert cli("report", "notes.md", "--force").status == 0
    assert notes.read_text().startswith("# ") and own.read_text() == "mine"


def test_a_failed_write_leaves_the_earlier_report(cli, recording, no_browser_work, tmp_path):
    for name in "notes.md", "notes-files":
        (tmp_path / name).write_text("mine")
    assert "Cannot write" in cli("report", "notes.md", "--force").err
    assert (tmp_path / "notes.md").read_text() == "mine" and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["report.docx"], ".html, .pdf, .md"),
        (["missing/report.html"], "Cannot write to the folder"),
        (["report.pdf"], "need Chromium"),
        (["report.md"], "need Chromium"),
        (["--recording", "T4"], "There are recordings of: Fake H100"),
        (["--measure"], "needs a GPU"),
        (["--model", "gpt2"], "needs a GPU"),
        (["--prompt", "Hello"], "Add --model"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, recording, tmp_path, monkeypatch, words, said):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(figures, "why_no_gpu", lambda: "there is none.")
    status, out, error = cli("report", *words)
    assert (status, out, error.count("\n")) == (2, "", 1) and said in error
    assert not list(tmp_path.glob("report*"))


@pytest.mark.parametrize("user", [0, 1000])
@pytest.mark.usefixtures("browser")
def test_only_root_loses_the_sandbox_and_a_failure_is_told(tmp_path, monkeypatch, user):
    (tmp_path / "chromium").write_text('#!/bin/sh\necho "$@" >&2\nexit 1\n')
    (tmp_path / "chromium").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with pytest.raises(gpt2lab.LabError, match=r"chromium failed \(--headless") as failure:
        chromium.print_to_pdf("")
    assert ("--no-sandbox" in str(failure.value)) == (user == 0)


def test_measure_records_first_and_reports_what_failed(cli, recorder, folders, tmp_path, monkeypatch):
    def microseconds(trial):
        if trial.variant.name == "lerp":
            raise gpt2lab.LabError("A wrong kernel gets no time.")
        return 5.0

    recorder.microseconds = microseconds
    monkeypatch.setattr(figures, "why_no_gpu", lambda: None)
    outcome = cli("report", tmp_path / "report.html", "--measure", "--json")
    assert outcome.status == 1 and outcome.json["recording"] == str(folders.own / "recordings" / "fake-h100.json")
    soup = page(tmp_path / "report.html")
    assert any("measured for this report" in text for text in texts(soup, "p")[:3])
    assert "A wrong kernel gets no time." in texts(soup, "td")
    checks = soup.find("h2", string="Correctness")
    assert "not recorded" in checks.find_next("code", string="adamw/lerp").parent.parent.text


@pytest.mark.slow
def test_a_model_adds_its_agreement_and_the_prompt_stays_text(cli, recording, model_folder, tmp_path, monkeypatch):
    prompt = "<u>`a`</u>"
    monkeypatch.setattr(figures, "why_no_gpu", lambda: None)
    monkeypatch.setattr(figures, "load", lambda name, device: gpt2lab.load(name, "emulator"))
    monkeypatch.setattr(figures, "agreement", lambda model, prompt: agreement(model, prompt, new_tokens=1))
    assert cli("report", "--model", model_folder, "--prompt", prompt).status == 0
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert text.count(f"<td>{html.escape(prompt)}</td>") == 2
    assert float(re.search(r"distribution is (\S+) nats", text)[1]) < 5e-5


def test_only_marked_text_has_markup_in_html():
    page = BeautifulSoup(html_page([Heading(1, ODD), Table("t", [{ODD: code("matmul/naive")}])], {}), "html.parser")
    assert page.title.text == page.h1.text == page.th.text == ODD
    assert [each.text for each in page.find_all("code")] == ["matmul/naive"]
