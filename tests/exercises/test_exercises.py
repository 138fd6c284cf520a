"""Each starter fails for the reason that its task gives, and each solution passes."""

import pytest

import gpt2lab
from gpt2lab.course.declarations import declarations
from gpt2lab.course.exercises import edited
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.course.templates import template
from gpt2lab.files import NOTEBOOKS
from tests.exercises.answers import SOLUTIONS, builds_are_slow, solved

SYMPTOMS = {
    "01_baseline": "elements are wrong",
    "02_reductions": "race",
    "07_tensor_cores": "elements are wrong",
    "08_pipelines": "cp.async",
    "09_scheduling": "fails at M=192",
    "11_hopper": "fails at M=16 N=16 K=160",
    "11_hopper/wgmma": "fails at M=64 N=64 K=512",
    "21_quantization": "BITS=4",
    "13_flash_attention": "fails at B=1 T=80",
    "15_kv_cache": "fails at B=2 T=5",
    "18_all_together": "race",
}


@pytest.mark.parametrize("name", declarations())
def test_the_starter_fails(name):
    exercise = gpt2lab.exercise(name)
    grade = exercise.grade(exercise.variant)
    assert not grade
    assert grade.points == 0
    if not name.endswith("/build"):
        assert SYMPTOMS.get(name, "OVER the budget") in grade.message
        assert (grade.shipped is not None) == (name in ("12_sweeps", "17_your_own_kernel"))
    else:
        assert "elements are wrong" in grade.steps[0].message


@pytest.mark.parametrize("name", builds_are_slow(declarations()))
def test_the_solution_passes(name):
    grade = gpt2lab.exercise(name).grade(solved(name))
    assert grade, grade.message
    assert grade.points == grade.out_of > 0
    assert grade.shipped is None or "file" not in SOLUTIONS[name]


@pytest.mark.parametrize("name", [name for name in declarations() if not declarations()[name].like])
def test_a_new_file_holds_the_task_and_is_the_starter(name):
    exercise, text = gpt2lab.exercise(name), template(f"--exercise {name}")
    variant = read_draft(f"{MARK} --exercise {name}\n{text}").variant
    assert (variant.launch, variant.parameters) == (exercise.variant.launch, exercise.variant.parameters)
    assert exercise.title in text and exercise.steps[-1].goal[:40] in text


def test_every_lesson_has_an_exercise():
    lessons = {path.stem for path in NOTEBOOKS.glob("*.ipynb")} - {"00_tour", "19_generate"}
    assert lessons - {"16_megakernel"} <= set(declarations())
    assert {f"{lesson}/build" for lesson in lessons} <= set(declarations())


def test_skipping_the_sinks_saves_traffic_but_fails():
    answer = solved("14_windowed_attention")
    careless = answer.replace(source=edited(answer.source, [[" && first_key >= sinks", ""]]))
    assert "elements are wrong" in gpt2lab.exercise("14_windowed_attention").grade(careless).message


@pytest.mark.parametrize("mended", [slice(0, 1), slice(1, 3)], ids=["the parity", "the release"])
def test_the_ring_needs_both_of_its_faults_mended(mended):
    exercise = gpt2lab.exercise("11_hopper")
    source = edited(exercise.variant.source, SOLUTIONS["11_hopper"]["edits"][mended])
    assert "fails at M=16 N=16 K=160" in exercise.grade(exercise.variant.replace(source=source)).message


def test_an_answer_must_be_right_at_the_sizes_of_the_real_models_too():
    answer = solved("02_reductions")
    narrow = answer.replace(source=answer.source.replace("c < C;", "c < min(C, 768);"))
    assert "fails at M=2 C=1024" in gpt2lab.exercise("02_reductions").grade(narrow).message


def test_leaving_shared_memory_out_is_no_cure_for_conflicts():
    grade = gpt2lab.exercise("06_bank_conflicts").grade(gpt2lab.variant("matmul", "naive"))
    assert not grade
    assert grade.traffic.bank_conflicts == 0


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (gpt2lab.variant("gelu", "naive"), "must be a matmul kernel"),
        (gpt2lab.variant("matmul", "naive").replace(source="nonsense"), "does not compile"),
        (gpt2lab.variant("matmul", "mma"), "float16 only"),
        (gpt2lab.variant("matmul", "cublas"), "needs a GPU"),
    ],
)
def test_a_wrong_answer_is_a_verdict(answer, words):
    grade = gpt2lab.exercise("01_baseline").grade(answer)
    assert not grade
    assert words in repr(grade)


def test_an_exercise_shows_its_task_and_budget():
    exercise = gpt2lab.exercise("03_bandwidth")
    for text in repr(exercise), exercise._repr_markdown_():
        assert exercise.task in text
        assert "global load sectors: at most 4,096" in text


def test_an_unknown_exercise_lists_the_others():
    with pytest.raises(gpt2lab.LabError, match="06_bank_conflicts"):
        gpt2lab.exercise("06")


def test_a_notebook_breaks_a_long_verdict_between_words():
    exercise = gpt2lab.exercise("02_reductions")
    grade = exercise.grade(exercise.variant)
    shown = grade._repr_mimebundle_()["text/plain"]
    assert shown.split() == grade.message.split()
    assert max(map(len, shown.splitlines())) <= 105 < max(map(len, grade.message.splitlines()))
