import json
import shutil

import pytest

from gpt2lab import variants
from gpt2lab.measure.recorded.evidence import exhibits
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.measure.recorded.recording import read_recording
from scripts import headlines, kernels_doc, release_check


def test_the_page_has_every_variant_and_all_the_evidence(recorder):
    page = kernels_doc.page(read_recording(record(progress=False).path))
    assert all(each.idea in page for each in variants())
    evidence = page.partition("## Evidence")[2].partition("## Sweeps")[0]
    for exhibit in exhibits():
        table = evidence.partition(f"### {exhibit.title}\n")[2].partition("###")[0]
        assert all(f" {column} |" in table for column in ("us", *exhibit.speed, *exhibit.counters, *exhibit.code))
        own = [row for row in table.splitlines() if "`matmul/cublas`" not in row or not exhibit.code]  # it has no code
        assert not any("| - |" in row for row in own)


def test_the_page_can_be_written_from_the_shipped_recording():
    page = kernels_doc.page(read_recording(kernels_doc.shipped_recording()))
    assert all(each.idea in page for each in variants())


@pytest.mark.slow
def test_headlines_wait_for_their_entries_and_the_release_check_for_fresh_ones(recorder, tmp_path, monkeypatch):
    pages = [shutil.copy(page, tmp_path / page.name) for page in headlines.PAGES]
    monkeypatch.setattr(headlines, "PAGES", pages)
    monkeypatch.setattr(kernels_doc, "PAGE", tmp_path / "kernels.md")

    def refresh():
        recording = read_recording(path)
        kernels_doc.PAGE.write_text(kernels_doc.page(recording), encoding="utf-8")
        for page in pages:
            page.write_text(headlines.rewritten(page, recording)[0], encoding="utf-8")
        return pages[0].read_text(encoding="utf-8")

    def faults():
        return " ".join([*release_check.faults_of_recording(path), *release_check.faults_of_docs(path)])

    readme, path = pages[0].read_text(encoding="utf-8"), record(progress=False).path
    assert refresh() == readme
    assert "--stale-only --part peer-kernels --part peer-model" in faults() and "README.md keeps" in faults()

    record(parts=["peer-kernels", "peer-model"], progress=False)
    assert "README.md does not have the recording's figures" in faults()
    assert "| Decode at batch 1, a token | 200.0 | 1.0 | 500.0 | 2.50 |\n" in refresh() and not faults()
    assert "takes 300.0 us." in pages[1].read_text(encoding="utf-8")

    content = json.loads(path.read_text())
    next(entry for entry in content["entries"] if entry["key"] == "decode batch 1")["fingerprint"]["source"] = "older"
    path.write_text(json.dumps(content))
    assert "| 2.50 | stale |" in refresh() and "--stale-only --part workloads" in faults()
