"""A kernel's source: highlighted, as a diff from its parent, or shaded by the memory traffic of each line."""

import difflib
import html
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.c_like import CudaLexer

from gpt2lab.emulator.analysis.traffic import LineCounts
from gpt2lab.errors import LabError
from gpt2lab.files import KERNELS, read_text
from gpt2lab.measure.kernel.case import Case, ShapeLike, teaching_case
from gpt2lab.measure.kernel.traffic import emulated_traffic
from gpt2lab.ops.call import emulator_for
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.compiler import project_headers
from gpt2lab.runtime.program import Program
from gpt2lab.views import style
from gpt2lab.views.figures import panels
from gpt2lab.views.still import Html

_CONTEXT = 3  # unchanged lines shown around a change
_BACKGROUNDS = {"+": "#dcf5e3", "-": "#fde4e1"}
FRAME = "border:1px solid #d5dae0;border-radius:4px;background:#fff;color:#1f2933;max-width:1000px"
HEADING = "padding:6px 10px;background:#f3f5f7;border-bottom:1px solid #d5dae0"
# JupyterLab gives a <pre> its theme's colour, which may be white, unless it is told to take the frame's.
# The type shrinks a little to fit a line of 120 characters to the frame. A line that is still too long wraps.
CODE = (
    "margin:0;padding:6px 0;font:12px/1.45 monospace;font-size:clamp(11px,1.33cqw,12px);letter-spacing:-0.02em;"
    "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;background:#fff;color:inherit"
)
_SHORT = 100  # a line of this many characters, with its margin, is taken to fit

_Strings = str | Sequence[str]
_Row = tuple[str, int | None, str, str]  # a sign, the line's number, its markup and its text

_HOT_CONTEXT = 2  # lines shown around one that touches memory
_COLUMNS = "   sectors  wavefronts  conflicts  line"


def source(variant: Variant | str, *, only: _Strings | None = None, hide: _Strings = ()) -> Html:
    """The kernel, highlighted, with its line numbers. `only` names functions or structs, its own or its headers'.

    In place of a variant it takes the name of a file in kernels/, such as "megakernel/mailbox.cuh".
    A line that contains any string of `hide` is left out.
    """
    if isinstance(variant, str):
        lines = _file(variant)
        name, file, idea = variant, variant, f"{len(lines)} lines"
    else:
        lines, name, idea = _lines(variant), _name(variant), variant.idea
        file = f"{variant.op}/{variant.name}.cu"
    if only is not None:
        name = name.partition(" ")[0]
        return _listing(name, *_excerpts(name, file, lines, only), hide)
    return _listing(name, idea, [(" ", number, *line) for number, line in enumerate(lines, 1)], hide)


def diff(variant: Variant, *, against: Variant | None = None, hide: _Strings = ()) -> Html:
    """What changed since the variant's parent, or since `against`. Line numbers are those of `variant`.

    A line that contains any string of `hide` is left out.
    """
    op = op_of(variant)
    if against is None:
        names = [each.name for each in op.variants]
        edited = variant.name in names and variant.source != op.variant(variant.name).source
        parent = variant.name if edited else variant.parent
        if parent not in names:
            raise LabError(f"{_name(variant)} has no shipped parent. Pass against=, or see it whole with views.source.")
        against = op.variant(parent)
    old, new = _lines(against), _lines(variant)
    matcher = difflib.SequenceMatcher(None, [text for _, text in old], [text for _, text in new], autojunk=False)
    rows: list[_Row] = []
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        if rows:
            rows.append((" ", None, "⋮", "..."))
        for change, old_start, old_end, start, end in group:
            if change != "equal":
                rows += [("-", None, *line) for line in old[old_start:old_end]]
            rows += [(" " if change == "equal" else "+", index + 1, *new[index]) for index in range(start, end)]
    heading = f"{_name(against, beside=variant)} → {_name(variant)}"
    return _listing(heading, variant.idea if rows else "The sources are the same.", rows, hide)


def _file(name: str) -> list[tuple[str, str]]:
    known = sorted(path.relative_to(KERNELS).as_posix() for path in KERNELS.glob("*/*.cu*"))
    if name not in known:
        nearest = " or ".join(map(repr, difflib.get_close_matches(name, known, n=2, cutoff=0)))
        raise LabError(f"There is no kernel file {name!r}. Pass a variant, or a file's name such as {nearest}.")
    return _highlighted(read_text(KERNELS / name))


def _excerpts(title: str, own: str, own_lines: list[tuple[str, str]], only: _Strings) -> tuple[str, list[_Row]]:
    """What they are, and their rows."""
    names = [only] if isinstance(only, str) else only
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)):
        raise LabError(f"only must be the name of a function or struct, or a list of them, not {names!r}.")
    headers = project_headers("\n".join(text for _, text in own_lines), own)
    files = {own: own_lines} | {file: _highlighted(text) for file, text in headers.items()}
    rows: list[_Row] = []
    used = []
    for name in names:
        found = [(file, span) for file, lines in files.items() if (span := _definition(name, lines))]
        if not found:
            raise LabError(f"{title} defines no function or struct {name!r}. See it with no only=.")
        file, span = found[0]
        rows += [(" ", None, "⋮", "...")] if rows else []
        rows += [(" ", index + 1, *files[file][index]) for index in span]
        used.append(file)
    return ", ".join(names) + f", from {', '.join(dict.fromkeys(used))}" * (set(used) != {own}), rows


def _definition(name: str, lines: list[tuple[str, str]]) -> range:
    """Its lines, with the comment above it, if it starts and ends in the first column. Empty if there is none."""
    texts = [text for _, text in lines]
    opening = re.compile(rf"struct (alignas\(\d+\) )?{re.escape(name)}\b|\w[^=(]*\b{re.escape(name)}\(")
    # A kernel's name may follow its launch bounds, and on the next line.
    heads = [
        re.sub(r"__launch_bounds__\(.*?\)", "", text + following) if text.startswith('extern "C"') else text
        for text, following in zip(texts, [*texts[1:], ""], strict=True)
    ]
    start = next((index for index, head in enumerate(heads) if opening.match(head)), len(texts))
    end = next((index for index in range(start, len(texts)) if texts[index].startswith("}")), -1)
    while start > 0 and texts[start - 1].startswith(("//", "template")):
        start -= 1
    return range(start, end + 1)


def _name(variant: Variant, beside: Variant | None = None) -> str:
    """With its settings, but for those that the one `beside` it shares."""
    shared = beside.settings.items() if beside else ()
    settings = ", ".join(f"{name}={value}" for name, value in variant.settings.items() if (name, value) not in shared)
    return f"{variant.op}/{variant.name}" + (f" ({settings})" if settings else "")


def _lines(variant: Variant) -> list[tuple[str, str]]:
    op_of(variant)
    if variant.source is None:
        raise LabError(f"{variant.op}/{variant.name} is a library's kernel: it has no source to show.")
    return _highlighted(variant.source)


def _highlighted(source: str) -> list[tuple[str, str]]:
    """Each line's markup and text. The file is highlighted whole, because a comment may span lines."""
    text = "\n".join(source.splitlines())
    markup = highlight(text, CudaLexer(stripnl=False), HtmlFormatter(nowrap=True, noclasses=True, style="xcode"))
    return list(zip(markup.split("\n"), text.split("\n"), strict=False))


def _listing(name: str, idea: str, rows: Sequence[_Row], hide: _Strings) -> Html:
    hidden = [hide] if isinstance(hide, str) else hide
    if not (isinstance(hidden, Sequence) and all(each and isinstance(each, str) for each in hidden)):
        raise LabError(f"hide must be a list of strings, each a part of the lines to leave out, not {hide!r}.")
    shown = [row for row in rows if not any(each in row[3] for each in hidden)]
    if len(shown) < len(rows):
        idea += f" ({style.counted(len(rows) - len(shown), 'line')} hidden)"
    markup, text = [], [f"{name}: {idea}"]
    for sign, number, code, plain in shown:
        margin = f"{number or '':>4} {sign} "
        line = f'<span style="color:#525d69">{margin}</span>{code}'
        line = f'<span style="background:{_BACKGROUNDS[sign]}">{line}</span>' if sign != " " else line
        markup.append(_hanging(line, margin, plain))
        text.append(margin + plain)
    heading = f'<div style="{HEADING}"><b>{html.escape(name)}</b><br>{html.escape(idea)}</div>'
    return Html(_framed(heading, markup), "\n".join(text))


def _framed(heading: str, lines: Iterable[str]) -> str:
    listing = f'<pre style="{CODE}">' + "\n".join(lines) + "</pre>"
    css = f"{FRAME};container-type:inline-size"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{css}">{heading}{listing}</div>'


def _hanging(markup: str, margin: str, code: str) -> str:
    """If the line wraps, the rest stands further in than its code, and clear of the margin."""
    if len(margin + code) <= _SHORT:
        return markup
    indent = 0.6 * (len(margin) + len(code) - len(code.lstrip()) + 4)
    return f'<span style="display:inline-block;padding-left:{indent:.0f}em;text-indent:-{indent:.0f}em">{markup}</span>'


def hot_lines(variant: Variant, *, shape: ShapeLike | None = None, precision: str | None = None) -> Html:
    """Each line's global sectors, shared wavefronts and bank conflicts. The data is the `lines` of `gpt2lab.traffic`.

    It is emulated, by default at the op's teaching shape, and in float32 if the variant has it.
    """
    panels.names([variant])
    case = teaching_case(variant, shape, panels.widest(variant, precision))
    lines = [each for each in emulated_traffic(case).lines or () if _weight(each)]
    most = max(map(_weight, lines), default=1)
    sources = _sources(case)
    rows = [(f"<b>{_COLUMNS}</b>", _COLUMNS)]
    for file in sorted({each.file for each in lines}, key=lambda name: (not name.endswith(".cu"), name)):
        heading = f"{'':{len(_COLUMNS)}}  {file or 'no source line'}"
        rows.append((f"<b>{html.escape(heading)}</b>", heading))
        rows += _rows(sources.get(file, ""), {each.line: each for each in lines if each.file == file}, most)
    note = "Emulated. The darker a line, the more sectors and wavefronts it takes; orange if it has bank conflicts."
    heading = f'<div style="{HEADING}"><b>{html.escape(str(case))}</b><br>{note}</div>'
    return Html(
        _framed(heading, (markup for markup, _ in rows)),
        "\n".join([f"{case}, emulated", *(text for _, text in rows)]),
    )


def _sources(case: Case) -> dict[str, str]:
    program = Program(emulator_for(case.variant))
    case.add_to(program)
    return {file: text for step in program.steps if step.launch for file, text in step.launch.kernel.sources.items()}


def _rows(source: str, hot: Mapping[int, LineCounts], most: int) -> Iterator[tuple[str, str]]:
    """The markup and the text of each line shown. A file that is not ours, such as a library's, has only counts."""
    formatter = HtmlFormatter(nowrap=True, noclasses=True, style="xcode")
    texts = dict(enumerate(source.removesuffix("\n").split("\n"), 1))
    markups = dict(enumerate(highlight(source, CudaLexer(stripnl=False), formatter).split("\n"), 1))
    near = {line + step for line in hot for step in range(-_HOT_CONTEXT, _HOT_CONTEXT + 1)}
    shown = sorted(near & texts.keys() | hot.keys())
    for before, line in zip([None, *shown], shown, strict=False):
        if before not in (None, line - 1):
            yield (f"{'⋮':>{len(_COLUMNS)}}",) * 2
        counts = hot.get(line, LineCounts("", line))
        figures = [(_sectors(counts), 10), (_wavefronts(counts), 12), (counts.bank_conflicts, 11)]
        margin = "".join(f"{value:>{width},}" if value else " " * width for value, width in figures) + f"{line:>6}  "
        markup = margin + markups.get(line, "")
        if line in hot:
            colour = "213,94,0" if counts.bank_conflicts else "0,114,178"
            markup = (
                f'<span style="background:rgba({colour},{0.07 + 0.33 * _weight(counts) / most:.2f})">{markup}</span>'
            )
        yield _hanging(markup, margin, texts.get(line, "")), margin + texts.get(line, "")


def _sectors(counts: LineCounts) -> int:
    copied = (counts.bulk_load_bytes + counts.bulk_store_bytes) // 32
    return counts.global_load_sectors + counts.global_store_sectors + 2 * counts.global_atomic_sectors + copied


def _wavefronts(counts: LineCounts) -> int:
    return counts.shared_load_wavefronts + counts.shared_store_wavefronts


def _weight(counts: LineCounts) -> int:
    return _sectors(counts) + _wavefronts(counts)
