"""Is a kernel right?"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2lab.errors import KernelError, LabError, NotEmulatedError, TooLargeError
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, precision_for
from gpt2lab.measure.kernel.guarded_program import GuardedProgram, Run, WrongResultError
from gpt2lab.measure.kernel.isolated import Outcome, is_edited, outcome_key, run_isolated
from gpt2lab.measure.kernel.real_sizes import past_the_grids_cap, refusal_at
from gpt2lab.measure.results import Printed
from gpt2lab.ops.call import emulated_card, emulator_for, fused_shape, why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.detection import open_device, why_no_gpu
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program

# Beside a GPU, the emulator takes a shape that was asked for only up to these, and else its default shapes.
_QUICK_ELEMENTS = 1 << 22
_QUICK_FLOPS = 1 << 26

# Hopper's kernels are persistent. On a card of so few multiprocessors, these small shapes give each block several
# tiles, and take its rings round more than once.
_FEW_MULTIPROCESSORS = 2
_CROWDED_SHAPES = {"matmul": {"M": 250, "N": 520, "K": 200}, "attention": {"B": 2, "T": 130, "H": 3, "D": 64}}

_emulated: dict[tuple[object, ...], Outcome] = {}  # beside a GPU, where each benchmark of a kernel checks it again


@dataclass(frozen=True, kw_only=True)
class Check(Printed):
    """The verdict on a kernel. It is true if the kernel passed."""

    op: str
    variant: str
    device: str
    precision: str
    passed: bool
    message: str
    shape: dict[str, Any]  # the shape that failed, or else the one with the largest error
    error: float  # the relative L2 error at that shape; NaN if the kernel gave no numbers to compare
    cases: int  # how many shapes were run

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.message


def check(
    variant: Variant, device: str = "auto", *, shape: ShapeLike | None = None, precision: str | None = None
) -> Check:
    """Compare a kernel with its op's float64 reference. A wrong kernel is a result, not an exception.

    With no `shape`, it runs each of the op's awkward and large shapes that the variant allows, each fused form that it
    does, and on a GPU GPT-2's real shapes too. `auto` is the GPU where there is one, and else the emulator, which also
    looks for races and for undefined values. It stands for a card that the variant runs on, or for the one that is
    named, as in "emulator:H100".
    A shape that is too large to emulate raises a LabError.
    On a GPU an edited kernel must pass in the emulator too. It runs in another process, so a fault or an endless
    loop costs this one nothing.
    """
    return _last_word(check_on_each_device(variant, device, shape=shape, precision=precision))


def check_case(case: Case, device: str = "cuda") -> Check:
    """`check` for one case, with its arrays aligned as the case says."""
    return _last_word(_verdicts(case.variant, case.precision, case, device))


def check_on_each_device(
    variant: Variant, device: str = "auto", *, shape: ShapeLike | None = None, precision: str | None = None
) -> list[Check]:
    """The verdicts that `check` rests on. The last decides; the emulator's comes before a GPU's."""
    op_of(variant)  # refuses what is no variant
    precision = precision_for(variant, precision)
    return _verdicts(variant, precision, None if shape is None else case_for(variant, shape, precision), device)


def default_cases(variant: Variant, precision: str, device: Device) -> list[Case]:
    """What `check` runs when it is given no shape."""
    op, on_gpu = op_of(variant), not isinstance(device, Emulator)
    real = (op.checked_shapes or op.real_shapes.values()) if on_gpu else ()
    shapes = [op.shape(each) for each in (*op.awkward_shapes, *op.large_shapes, *real)]
    cases = [Case(variant, shape, precision) for shape in shapes if not why_not_at(variant, shape)]
    if not on_gpu and variant.min_arch >= 90 and op.name in _CROWDED_SHAPES:
        crowded = Case(variant, op.shape(_CROWDED_SHAPES[op.name]), precision, multiprocessors=_FEW_MULTIPROCESSORS)
        cases += [] if why_not_at(variant, crowded.shape) else [crowded]
    for form in op.forms:
        for given in *form.shapes, *(form.real_shapes if on_gpu else ()):
            asked = {**given, form.key: form.name}
            try:
                shape = fused_shape(op, variant, asked, precision, device)
            except KernelError:  # running the case turns the error into a verdict
                shape = op.shape(asked)
            if shape:
                cases.append(Case(variant, shape, precision))
    return cases


def _last_word(verdicts: list[Check]) -> Check:
    *others, last = verdicts
    if last and others:
        return dataclasses.replace(last, message=f"{last.message} It passes in the emulator too.")
    return last


def _verdicts(variant: Variant, precision: str, asked: Case | None, device: str) -> list[Check]:
    target = checking_device(device, variant)
    if reason := why_not_on(variant, target) or (asked and why_not_at(variant, asked.shape, target)):
        raise LabError(reason)
    cases = [asked] if asked else default_cases(variant, precision, target)
    if not cases:
        raise LabError(f"{variant.op}/{variant.name} allows none of the default shapes. Give a `shape`.")
    if target.name != "cuda" and is_edited(variant) and not asked:
        return [_verdict(target, _outcomes_up_to_real_sizes(target, cases))]
    if target.name != "cuda" or not is_edited(variant):
        return [_verdict(target, zip(cases, (run_case(target, case) for case in cases), strict=True))]

    def on_gpu() -> Check:
        return _verdict(target, zip(cases, run_isolated(cases, target.name), strict=False))

    # The device that was named goes first. Else the emulator does, because it names the line of a fault.
    live = on_gpu() if device == "cuda" else None
    if live is not None and not live:
        return [live]
    emulated, unseen = _emulate_beside_gpu(variant, precision, asked, target.card)
    if emulated is not None and not emulated:
        return [emulated]
    live = on_gpu() if live is None else live
    if live and unseen:
        live = dataclasses.replace(live, message=f"{live.message} {unseen}")
    return [live] if emulated is None or unseen else [emulated, live]


def _outcomes_up_to_real_sizes(emulator: Device, cases: list[Case]) -> Iterator[tuple[Case, Outcome]]:
    """The cases' own. Then those of the launches that a GPU's check would make, as far as they can be told here."""
    yield from ((case, run_case(emulator, case)) for case in cases)
    op, variant, precision = cases[0].op, cases[0].variant, cases[0].precision
    for shape in map(op.shape, op.checked_shapes or op.real_shapes.values()):
        real = Case(variant, shape, precision)
        if not why_not_at(variant, shape, emulator) and (refusal := refusal_at(real, emulator.card)):
            yield real, Outcome(math.nan, refusal)
    for case in past_the_grids_cap(Case(variant, op.shape(op.teaching_shape), precision), emulator.card):
        yield case, run_case(emulator, case)


def checking_device(name: str, variant: Variant | None = None) -> Device:
    """Unless the name says which, the emulator stands for a card that the variant runs on."""
    if name == "emulator" or (name == "auto" and why_no_gpu()):
        return emulator_for(variant, races=True) if variant else Emulator(races=True)
    if not (device := open_device(name)).runs_kernels:
        raise LabError('The device "cpu" runs NumPy, not kernels. Use the device "emulator" to run them with no GPU.')
    return Emulator(device.card, races=True) if isinstance(device, Emulator) else device


def run_case(device: Device, case: Case, run: Run = Program.run) -> Outcome:
    if device.name == "emulator":
        case.refuse_if_too_large_to_emulate()
    if case.multiprocessors:
        device = Emulator(dataclasses.replace(device.card, multiprocessors=case.multiprocessors), races=True)
    try:
        program = GuardedProgram(device, case)
    except KernelError as failure:
        return Outcome(math.nan, str(failure), refused=True)
    try:
        return Outcome(program.largest_error(run))
    except (KernelError, WrongResultError) as failure:
        return Outcome(getattr(failure, "error", math.nan), str(failure), isinstance(failure, NotEmulatedError))
    except TooLargeError as error:
        raise TooLargeError(f"{case} has no verdict. {error}") from None


def _emulate_beside_gpu(
    variant: Variant, precision: str, asked: Case | None, card: Card
) -> tuple[Check | None, str | None]:
    """In the form that it takes on the GPU's card. Then in the emulator's usual one, if that can tell any more."""
    verdict, unseen = _emulate_as(card, variant, precision, asked)
    has_forms = any("__CUDA_ARCH" in text for text in (variant.source or "", *variant_headers(variant).texts.values()))
    differs = emulated_card(variant).architecture != card.architecture
    if (verdict is None or verdict) and (unseen or has_forms) and differs:
        usual, unseen_too = _emulate_as(emulated_card(variant), variant, precision, asked)
        if usual is not None and (not usual or (unseen and not unseen_too)):
            return usual, unseen_too
    return verdict, unseen


def _emulate_as(card: Card, variant: Variant, precision: str, asked: Case | None) -> tuple[Check | None, str | None]:
    """The emulator's verdict on the shapes that it can run, and what to say if there are any that it cannot.

    A kernel that it refuses to start may be right: it may use instructions that only a GPU has.
    """
    emulator = Emulator(card, races=True)
    unseen = "The emulator cannot run it{}, so the GPU alone decides, and races go unseen: {}"
    if reason := why_not_on(variant, emulator):
        return None, unseen.format("", reason)

    quick = [asked] if asked and asked.is_within(_QUICK_ELEMENTS, _QUICK_FLOPS) else []
    outcomes = list(_remembered_outcomes(emulator, quick))
    if all(outcome.refused for _, outcome in outcomes):
        outcomes = list(_remembered_outcomes(emulator, default_cases(variant, precision, emulator)))
    if not outcomes:
        return None, unseen.format("", "the variant allows none of the default shapes.")
    ran = [(case, outcome) for case, outcome in outcomes if not outcome.refused]
    verdict = _verdict(emulator, ran) if ran else None
    for case, outcome in outcomes:
        if outcome.refused:
            where = f" at {op_of(variant).describe(case.shape)}" if ran else ""
            return verdict, unseen.format(where, outcome.failure)
    return verdict, None


def _remembered_outcomes(emulator: Device, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
    """Up to the first fault."""
    for case in cases:
        if (key := outcome_key(case, emulator.description)) not in _emulated:
            try:
                _emulated[key] = run_case(emulator, case)
            except TooLargeError as error:
                _emulated[key] = Outcome(math.nan, str(error), refused=True)
        yield case, (outcome := _emulated[key])
        if outcome.failure is not None and not outcome.refused:
            return


def _verdict(device: Device, outcomes: Iterable[tuple[Case, Outcome]]) -> Check:
    """Takes no more outcomes after a failure."""
    seen = []
    for case, outcome in outcomes:
        seen.append((case, outcome))
        if outcome.failure is not None:
            few = f", with {case.multiprocessors} multiprocessors" if case.multiprocessors else ""
            what = f"fails at {op_of(case.variant).describe(case.shape)}{few}: {outcome.failure}"
            break
    else:
        case, outcome = max(seen, key=lambda each: each[1].error)
        counted = "1 shape" if len(seen) == 1 else f"{len(seen)} shapes"
        what = f"passes on {counted}; the largest relative error is {outcome.error:.1e}."
    return Check(
        **case.identity,
        device=device.name,
        passed=outcome.failure is None,
        message=f"{case.variant.op}/{case.variant.name} in {case.precision} on {device.description} {what}",
        error=outcome.error,
        cases=len(seen),
    )
