"""Instruments. Each returns plain data."""

from gpt2lab.measure._instruments import ablation, ceilings, decode_study, roofline, sweep
from gpt2lab.measure._model_results import Ablation, DecodeStudy, Span, Timeline
from gpt2lab.measure._nsight import Profile, profile
from gpt2lab.measure._recorder import record
from gpt2lab.measure._recording import Recording
from gpt2lab.measure._resources import LaunchResources, Resources, resources
from gpt2lab.measure._results import Ceilings, Roofline, Sweep
from gpt2lab.measure._store import load_recording, recordings
from gpt2lab.measure._timeline import timeline
from gpt2lab.measure._trace import WarpTrace, trace
from gpt2lab.measure._workloads import WorkloadTime, time_workloads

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
    "time_workloads",
    "timeline",
    "trace",
]
