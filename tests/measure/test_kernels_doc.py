from gpt2lab import variants
from gpt2lab.measure._evidence import exhibits
from gpt2lab.measure._jobs import gpu_jobs
from gpt2lab.measure._record import is_fresh, record
from gpt2lab.measure._recording import read_recording
from gpt2lab.measure._recording_file import read_file
from scripts import kernels_doc


def test_the_page_has_every_variant_and_all_the_evidence(recorder):
    page = kernels_doc.page(read_recording(record(progress=False).path))
    assert all(each.idea in page for each in variants())
    evidence = page.partition("## Evidence")[2].partition("## Sweeps")[0]
    for exhibit in exhibits():
        table = evidence.partition(f"### {exhibit.title}\n")[2].partition("###")[0]
        assert all(f" {column} |" in table for column in ("us", *exhibit.speed, *exhibit.counters, *exhibit.code))
        own = [row for row in table.splitlines() if "`matmul/cublas`" not in row or not exhibit.code]  # it has no code
        assert not any("| - |" in row for row in own)


def test_the_shipped_recording_is_whole_and_fresh():
    path = kernels_doc.shipped_recording()
    _, entries = read_file(path)
    wanting = [job.address for job in gpu_jobs() if not is_fresh(job, entries)]
    assert not wanting, "On a GPU, run: gpt2lab record data/recordings --stale-only"
    assert path.stat().st_size < 480_000


def test_the_committed_page_is_current():
    page = kernels_doc.page(read_recording(kernels_doc.shipped_recording()))
    assert kernels_doc.PAGE.read_text(encoding="utf-8") == page, "Run: python scripts/kernels_doc.py"
