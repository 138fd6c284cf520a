"""gpt2lab report: write up one GPU's figures."""

import argparse
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.cli._generate import DEFAULT_PROMPT
from gpt2lab.measure._agreement import Agreement, agreement
from gpt2lab.measure._recorder import record
from gpt2lab.measure._store import load_recording
from gpt2lab.model._load import load
from gpt2lab.runtime._devices import why_no_gpu


def register(commands: Commands) -> None:
    parser = add_command(commands, "report", run, "write up a GPU's figures as HTML, PDF or Markdown")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="report.html", help=".html, .pdf or .md (default: report.html)"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--recording", help="a recording's file, or part of its GPU's name (default: the preferred)")
    source.add_argument("--measure", action="store_true", help="run `gpt2lab record` on this GPU first, and use that")
    parser.add_argument("--model", help="also compare the two presets' predictions and text on this model, on the GPU")
    parser.add_argument("--prompt", help=f'what --model continues (default: "{DEFAULT_PROMPT}")')
    parser.add_argument("--force", action="store_true", help="replace an earlier report, with any edits to it")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from gpt2lab.views._report._sections import report
    from gpt2lab.views._report._writer import check_destination, write_report

    path = Path(arguments.file)
    check_destination(path, force=arguments.force)
    if arguments.measure and (reason := why_no_gpu()):
        raise LabError(f"--measure needs a GPU, and {reason} Leave it out to report on a recording.")
    agreed = _agreement(arguments.model, arguments.prompt)
    measured = record() if arguments.measure else None
    failures = measured.failures if measured else {}
    for entry, reason in failures.items():
        note(f"Failed: {entry}: {reason}")

    recording = load_recording(measured.path if measured else arguments.recording)
    if recording.is_empty:
        raise LabError(f"{recording.path} holds no figures to report. Run `gpt2lab record`, or name another recording.")
    files = write_report(report(recording, measured, agreed), path, force=arguments.force)
    if arguments.json:
        show_json({"files": [str(file) for file in files], "recording": str(recording.path), "gpu": recording.gpu})
    else:
        show(f"Wrote {path}" + (f", and {len(files) - 1} figures and tables in {files[1].parent}" if files[1:] else ""))
    return 1 if failures else 0


def _agreement(model: str | None, prompt: str | None) -> Agreement | None:
    if model is None:
        if prompt is not None:
            raise LabError("--prompt needs a model to continue it. Add --model gpt2.")
        return None
    if reason := why_no_gpu():
        raise LabError(f"--model runs both presets' kernels, which needs a GPU, and {reason} Leave it out.")
    return agreement(load(model, "cuda"), DEFAULT_PROMPT if prompt is None else prompt)
