"""Instruments. Each returns plain data."""

from gpt2lab.measure._ablation import Ablation, ablation
from gpt2lab.measure._ceilings import Ceilings
from gpt2lab.measure._decode_study import DecodeStudy, decode_study
from gpt2lab.measure._profile import Profile, profile
from gpt2lab.measure._record import record
from gpt2lab.measure._recording import Recording
from gpt2lab.measure._recordings import load_recording, recordings
from gpt2lab.measure._resources import LaunchResources, Resources, resources
from gpt2lab.measure._roofline import Roofline, ceilings, roofline
from gpt2lab.measure._sweep import Sweep, sweep
from gpt2lab.measure._timeline import Span, Timeline, timeline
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
