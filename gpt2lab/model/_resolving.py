"""The settings that the user left unsaid, worked out from the others. Choices that conflict raise."""

from gpt2lab._errors import LabError
from gpt2lab.model._megakernel import REPLACED_OPS, STEP_ONLY_OPS, Sizing
from gpt2lab.model._settings import Settings
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import PRECISIONS, Variant

Chosen = dict[str, Variant]  # by op


def uses_softmax(attention: Variant | None) -> bool:
    return attention is not None and attention.launch is OPS["attention"].variant("naive").launch


def chosen_variants(settings: Settings) -> Chosen:
    """The user's, and with a softmax the attention that runs it."""
    chosen = dict(settings.chosen)
    if "softmax" in chosen:
        attention = chosen.setdefault("attention", OPS["attention"].variant("naive"))
        if not uses_softmax(attention):
            raise LabError(
                f"softmax={chosen['softmax'].name!r} conflicts with attention={attention.name!r}, which has "
                'its own softmax inside. Choose attention="naive", or softmax=None.'
            )
    return chosen


def precision(settings: Settings, chosen: Chosen) -> str:
    usual = "float32" if settings.is_baseline else settings.usual_precision
    variants = [*chosen.values(), *([settings.megakernel] if settings.decoder == "megakernel" else [])]
    for each in [settings.precision] if settings.precision else [usual, *PRECISIONS]:
        if all(each in variant.precisions for variant in variants):
            return each
    needs = [f"precision={settings.precision!r}"] if settings.precision else []
    needs += [
        f"{variant.op}={variant.name!r} ({variant.precisions[0]} only)"
        for variant in variants
        if len(variant.precisions) == 1
    ]
    raise LabError(f"A model runs in one precision, so these conflict: {', '.join(needs)}.")


def fuse(settings: Settings) -> bool:
    separate = [op for op in ("gelu", "residual") if op in settings.chosen]
    if separate and settings.fuse:
        raise LabError(
            f"{separate[0]}={settings.chosen[separate[0]].name!r} conflicts with fuse=True, which leaves that kernel "
            "nothing to do. Choose fuse=False."
        )
    return not (separate or settings.is_baseline) if settings.fuse is None else bool(settings.fuse)


def overlap(settings: Settings) -> bool:
    return not settings.is_baseline if settings.overlap is None else bool(settings.overlap)


def batch_decoder(settings: Settings, megakernel: Sizing) -> str:
    chosen = settings.chosen
    cached = [op for op in ("matvec", "decode_attention", "store_kv") if op in chosen]
    if cached and settings.decoder == "recompute":
        raise LabError(
            f"{cached[0]}={chosen[cached[0]].name!r} conflicts with decoder='recompute', which has no "
            'KV cache and no decode step. Choose decoder="cached".'
        )
    if settings.decoder == "megakernel":
        if reason := megakernel.why_not():
            raise LabError(reason)
        if idle := [op for op in STEP_ONLY_OPS if op in chosen]:
            raise LabError(
                f"{idle[0]}={chosen[idle[0]].name!r} conflicts with decoder='megakernel', which does the whole decode "
                'step itself. Choose decoder="graph".'
            )
    if settings.decoder:
        return settings.decoder
    if settings.is_baseline:
        return "cached" if cached else "recompute"
    return "graph" if megakernel.device.has_graphs else "cached"


def megakernel_wins(settings: Settings, precision: str, megakernel: Sizing) -> bool:
    """It is the fastest for one row on a GPU, unless the user has chosen something that it would pass over."""
    passed_over = settings.chosen.keys() & REPLACED_OPS or not (fuse(settings) and overlap(settings))
    if settings.decoder or settings.is_baseline or passed_over or settings.alignment is not None:
        return False
    return megakernel.device.has_graphs and precision == "float16" and not megakernel.why_not()
