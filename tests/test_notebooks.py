"""The notebooks as they are stored, which is how GitHub shows them."""

import json

import pytest

from scripts.execute_notebooks import notebooks_named


@pytest.mark.parametrize("path", notebooks_named([]), ids=lambda path: path.stem)
def test_a_notebook_is_small_and_holds_pictures_in_place_of_widgets(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    advice = f"Run: make notebooks NOTEBOOKS={path.stem}"
    assert path.stat().st_size < 400_000, advice
    assert "widgets" not in notebook["metadata"], advice
    assert not [kind for kind in kinds if "widget" in kind or "plotly" in kind], advice
    assert "image/png" in kinds, advice
    assert "error" not in {output["output_type"] for output in outputs}


@pytest.mark.parametrize("path", notebooks_named([]), ids=lambda path: path.stem)
def test_a_diagram_is_narrow_enough_not_to_wrap(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    prose = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    diagrams = [block for block in prose.split("```")[1::2] if block.startswith("text")]
    assert [line for diagram in diagrams for line in diagram.splitlines() if len(line) > 80] == []
