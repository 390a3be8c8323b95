"""What the scheduler assumes of each device."""

from dataclasses import dataclass

from .native import Cpu
from .xla import TUNINGS, Tuning


@dataclass(frozen=True)
class Device:
    xla: Tuning
    native: Cpu | None = None
    """What runs the walks, if the device has native code."""


DEVICES = {name: Device(tuning) for name, tuning in TUNINGS.items()}
DEVICES["cpu"] = Device(TUNINGS["cpu"], Cpu())
