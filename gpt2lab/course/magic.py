"""`%%kernel` turns a cell of CUDA into a variant, and `%kernel` writes such a cell to start from."""

import builtins
import html
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from gpt2lab.course.kernel_files import MARK, Draft, read_draft
from gpt2lab.course.ranking import try_out
from gpt2lab.course.templates import template
from gpt2lab.errors import LabError
from gpt2lab.measure.results import Estimate
from gpt2lab.ops.variant import Variant
from gpt2lab.views.figures.estimates import weighty_limits
from gpt2lab.views.figures.listings import FRAME
from gpt2lab.views.still import Html
from gpt2lab.views.style import DARK, RED, duration

_FRAME = f"{FRAME};padding:8px 12px"
_MESSAGE = (
    "font:12px/1.45 monospace;white-space:pre-wrap;word-break:normal;"
    "margin:0 0 6px;padding:2px 8px;background:#fff;color:inherit;border-left:4px solid"
)
_NOT_ALONE = "Copy this into a new cell. Or run the %kernel line alone in a cell, which then turns into this."
_COLOURS = {True: "#009e73", False: "#d55e00"}


@magics_class
class KernelMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._typed = ""  # the running cell as the user sees it, if this extension was loaded before it began
        shell.events.register("pre_run_cell", lambda info: setattr(self, "_typed", info.raw_cell or ""))

    @no_var_expand
    @line_cell_magic
    def kernel(self, line: str, cell: str | None = None) -> None:
        """Compile, check, count and rank a cell of CUDA, and keep it in a variable as a Variant.

            %%kernel OP [options]                    a kernel whose `// gpt2lab:` lines say how it is launched
            %%kernel OP --like VARIANT [options]     a kernel with that variant's arguments and launch
            %%kernel --exercise NAME [options]       an answer to an exercise, which is graded
            %kernel ...                              with one %, alone in a cell: turn it into such a cell

        --name NAME               the variable, and the variant's name (default: mine)
        --precision PRECISION     float16 (the default, if the parent has it) or float32
        --fast-math               compile as with nvcc's --use_fast_math
        --set PARAMETER=VALUE     change or add a compile-time constant; may be repeated
        --grid "X, Y, Z", --block "X, Y, Z", --shared-bytes "BYTES"
                                  the launch shape, as formulas such as "ceil(N / TILE), M"
        """
        shell: Any = self.shell
        try:
            if cell is not None:
                above, found, _ = self._typed.partition("%%kernel")
                blank = "\n" * above.count("\n") if found and not above.strip() else ""  # which IPython drops
                display(_run(read_draft(f"{blank}{MARK} {line}\n{cell}"), shell.user_ns))
                return
            starter = f"%%kernel {line}\n{template(line)}".rstrip()
            if "\n" not in self._typed.strip() and self._typed.lstrip().startswith("%kernel"):
                shell.set_next_input(starter, replace=True)  # a cell below would be added again by each Run All
            else:
                display(_panel([(True, starter)], [], [_NOT_ALONE]))
        except LabError as error:
            raise UsageError(str(error)) from None


def _run(draft: Draft, variables: dict[str, Any]) -> Html:
    """A wrong kernel is not kept, so that no later cell runs it in the notebook's own CUDA context."""
    variant, name = draft.variant, draft.variant.name
    held = variables.get(name, getattr(builtins, name, variant))
    if not isinstance(held, Variant):
        raise LabError(
            f"The name {name} is taken, by a {type(held).__name__}, and the kernel would replace it. "
            "Choose another with --name."
        )
    variables.pop(name, None)
    replaced = [] if held.name == name else [f"The variable {name} no longer holds {held.op}/{held.name}."]
    if draft.exercise:
        grade = draft.exercise.grade(variant)
        variables[name] = variant
        return _panel([(grade.passed, grade.message)], [], [*replaced, f"The variable {name} holds this answer."])

    result = try_out(variant)
    if result.passed:
        variables[name] = variant
    kept = f"The variable {name} holds this kernel." if result.passed else "A wrong kernel is kept in no variable."
    verdicts = [(each.passed, each.message) for each in result.checks]
    estimate = next((rung.estimate for rung in result.rungs if rung.variant == name), None)
    return _panel(verdicts, result.rows(), [*result.findings(), *replaced, kept], name, estimate)


def _panel(
    verdicts: list[tuple[bool, str]],
    rows: list[dict[str, str]],
    remarks: list[str],
    own: str = "",
    estimate: Estimate | None = None,
) -> Html:
    from tabulate import tabulate

    parts = [f'<pre style="{_MESSAGE} {_COLOURS[passed]}">{html.escape(text)}</pre>' for passed, text in verdicts]
    lines = [text for _, text in verdicts]
    if rows:
        body = [_row("td", list(row.values()), row["variant"] == own) for row in rows]
        parts.append(f'<table style="margin:8px 0">{_row("th", list(rows[0]), False)}{"".join(body)}</table>')
        lines.append(tabulate(rows, "keys", disable_numparse=True))
    parts += [_limits(estimate)] if estimate else []
    parts += [f'<div style="font-size:12px;white-space:pre-wrap">{html.escape(remark)}</div>' for remark in remarks]
    markup = f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME}">{"".join(parts)}</div>'
    return Html(markup, "\n".join([*lines, *remarks]))


def _limits(estimate: Estimate) -> str:
    """The bars of `views.plot_estimate`, as markup, which a saved notebook shows with no script."""
    rows = ["<b>The time that each limit alone would take, estimated</b>"]
    for name, time in weighty_limits(estimate).items():
        width = 300 * time / estimate.limits[estimate.bottleneck]
        colour = RED if name == estimate.bottleneck else DARK
        bar = f'<span style="display:inline-block;width:{width:.0f}px;height:10px;background:{colour}"></span>'
        rows.append(f'<span style="display:inline-block;width:160px">{html.escape(name)}</span>{bar} {duration(time)}')
    return f'<div style="font-size:12px;margin:8px 0">{"<br>".join(rows)}</div>'


def _row(tag: str, cells: list[str], marked: bool) -> str:
    style = "background:#fff3cf;font-weight:bold" if marked else "background:#fff"
    css = "padding:2px 8px" + ";white-space:nowrap" * (tag == "td")
    markup = "".join(
        f'<{tag} style="text-align:{"right" if index else "left"};{css}">{html.escape(cell)}</{tag}>'
        for index, cell in enumerate(cells)
    )
    return f'<tr style="color:#1f2933;{style}">{markup}</tr>'
