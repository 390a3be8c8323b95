"""What the scheduler assumes of each device."""

from dataclasses import dataclass

from .native import Cpu, Gpu
from .xla import TUNINGS, Tuning


@dataclass(frozen=True)
class Device:
    xla: Tuning
    native: Cpu | Gpu | None = None
    """What runs the walks, if the device has native code."""


DEVICES = {
    "cpu": Device(TUNINGS["cpu"], Cpu()),
    "cuda": Device(TUNINGS["cuda"], Gpu()),
    "gpu": Device(TUNINGS["gpu"]),
    "tpu": Device(TUNINGS["tpu"]),
    "portable": Device(TUNINGS["portable"]),
}
