"""Instruments. Each returns plain data."""

from gpt2lab.measure.instruments import ablation, ceilings, decode_study, roofline, sweep
from gpt2lab.measure.kernel.nsight import Profile, profile
from gpt2lab.measure.kernel.resources import LaunchResources, Resources, resources
from gpt2lab.measure.kernel.trace import WarpTrace, trace
from gpt2lab.measure.model_results import Ablation, DecodeStudy, Span, Timeline
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.recorded.store import load_recording, recordings
from gpt2lab.measure.results import Ceilings, Roofline, Sweep
from gpt2lab.measure.whole_model.timeline import timeline
from gpt2lab.measure.whole_model.workloads import WorkloadTime

__all__ = [
    "Ablation",
    "Ceilings",
    "DecodeStudy",
    "LaunchResources",
    "Profile",
    "Recording",
    "Resources",
    "Roofline",
    "Span",
    "Sweep",
    "Timeline",
    "WarpTrace",
    "WorkloadTime",
    "ablation",
    "ceilings",
    "decode_study",
    "load_recording",
    "profile",
    "record",
    "recordings",
    "resources",
    "roofline",
    "sweep",
    "timeline",
    "trace",
]
