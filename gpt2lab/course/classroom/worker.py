"""The process that grades one hand-in, in an empty folder. It reads its job from standard input.

After each step it adds the grade so far to the file that its argument names, so a limit costs only the later steps.
"""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpt2lab.course.classroom.handins import MOST_SOURCE_BYTES, read_handed_in
from gpt2lab.course.exercises import Exercise, Grade, exercise
from gpt2lab.course.includes import confined
from gpt2lab.course.kernel_files import read_draft
from gpt2lab.errors import LabError
from gpt2lab.files import KERNELS, real_path

_MOST_HEADERS = 50


def main(reply: Path) -> None:
    job = json.load(sys.stdin)
    task = exercise(job["exercise"], job["exercises"])
    written = {Path(name): text for name, text in job["written"].items()}

    def send(**fields: object) -> None:
        with reply.open("a", encoding="utf-8") as file:
            print(json.dumps(fields), file=file)

    try:
        for grade in _grades(task, job["source"], Path(job["file"]), job["has_own_folder"], written):
            is_given = grade.shipped and grade.shipped == task.original
            shipped = f"{grade.shipped} (the starter's original)" if is_given else grade.shipped
            send(passed=grade.passed, points=grade.points, shipped=shipped, message=grade.message, remark=_gist(grade))
    except LabError as error:
        send(stopped=str(error))
    except MemoryError:
        send(stopped="It asked for more memory than there is.")


def _gist(grade: Grade) -> str:
    """The first fault, or the first limit that was not met."""
    for number, step in enumerate(grade.steps, 1):
        if not step.passed:
            lines = [line.strip() for line in step.message.split("\n")]
            telling = next((line for line in lines if re.search(r"\b(OVER|SHORT|error)\b", line)), lines[0])
            return f"Step {number}: " * (len(grade.steps) > 1) + re.sub(r"^\S+ in \w+ on .*? fails at", "At", telling)
    return grade.message.partition("not yet. ")[2]


def _grades(task: Exercise, source: str, file: Path, has_own_folder: bool, written: dict[Path, str]) -> Iterator[Grade]:
    code, headers = confined(source, "The answer")
    _copy_headers(headers, real_path(file.parent), has_own_folder, written)
    answer = read_draft(source, "answer", task=task).variant
    return task.grade_by_steps(dataclasses.replace(answer, source=code, name="answer"))


def _copy_headers(names: list[str], home: Path, is_own: bool, written: dict[Path, str]) -> None:
    """Those of the answer's notebook, or in or below its folder, to the working folder. The compiler finds no other."""
    waiting, copied = [Path(name) for name in names], set[Path]()
    while waiting:
        if (
            (name := waiting.pop()) in copied
            or (KERNELS / name).is_file()
            or not (name in written or (home / name).is_file())
        ):
            continue
        if len(copied) == _MOST_HEADERS:
            raise LabError(f"It has more than {_MOST_HEADERS} headers of its own.")
        code, others = confined(written[name] if name in written else _read_header(name, home, is_own), str(name))
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(code, encoding="utf-8")
        copied.add(name)
        waiting += [folder / other for other in others for folder in (name.parent, Path())]


def _read_header(name: Path, home: Path, is_own: bool) -> str:
    if not is_own:
        raise LabError(f"It includes {name}, which lies among other students' files. Give each student a folder.")
    if real_path(home / name) != home / name:
        raise LabError(f"It includes {name} through a link, which is not followed.")
    return read_handed_in(home / name, MOST_SOURCE_BYTES)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
