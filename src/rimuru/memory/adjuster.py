"""The memory policies. Once a step, a policy says how many pages should be expert slots."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.memory.shares import ExpertCounts


class Pressure(NamedTuple):
    """The pool as it would stand if this step's requests took their pages and the slots stayed."""

    slots: int
    spare: int  # KV pages left free, scattered ones included; negative where the step lacks some
    kv_per_expert: int
    busy: bool  # whether the step runs any tokens

    @property
    def room(self) -> int:
        """The most slots that leave the step its pages."""
        return self.slots + self.spare // self.kv_per_expert


class Adjuster(ABC):
    """Requests are admitted against the pool less `least_slots`, so a policy yields at least that far."""

    def __init__(self, experts: ExpertCounts, least_slots: int, most_slots: int) -> None:
        self.experts = experts
        self.least_slots = least_slots
        self.most_slots = most_slots

    @abstractmethod
    def wanted_slots(self, pressure: Pressure) -> int:
        """The scheduler holds the answer between the floor and `most_slots`, and within `pressure.room`."""


class AutoAdjuster(Adjuster):
    """Free pages go to experts, and experts yield to requests."""

    # Expert pages that may lie free while requests run. What one request gives back, the next soon needs,
    # and a slot that is granted in between costs a fetch and serves nothing.
    SLACK = 2

    def wanted_slots(self, pressure: Pressure) -> int:
        if pressure.busy and pressure.room > pressure.slots:
            return max(pressure.slots, pressure.room - self.SLACK)
        return pressure.room


class ThresholdAdjuster(Adjuster):
    """The published rule, which counts in thirds of an expert page."""

    def wanted_slots(self, pressure: Pressure) -> int:
        thirds = 3 * pressure.spare // pressure.kv_per_expert  # rounds a lack up and what is free down
        lacking, free = max(0, -thirds), max(0, thirds)
        if lacking > 0:
            return pressure.slots - -(-(lacking + 1) // 3)
        if free < 2:
            return pressure.slots - 1
        if free > 9:
            return pressure.slots + min(5, (free - 9) // 3)
        return pressure.slots


class FixedAdjuster(Adjuster):
    """A split that is set at start."""

    def wanted_slots(self, pressure: Pressure) -> int:
        return self.most_slots


def make_adjuster(config: EngineConfig, experts: ExpertCounts) -> Adjuster:
    if config.memory_policy == "auto":
        return AutoAdjuster(experts, experts.floor, experts.offloadable)
    if config.memory_policy == "threshold":
        return ThresholdAdjuster(experts, experts.floor, experts.offloadable)
    resident = experts.total if config.resident_experts is None else config.resident_experts
    fewest = experts.permanent + experts.floor
    if not fewest <= resident <= experts.total:
        raise StartupError(
            f"--resident-experts is {resident}: use {fewest} to {experts.total}. The model has "
            f"{experts.total} experts, {experts.permanent} of them are never offloaded, and one layer "
            f"needs room for {experts.floor} more"
        )
    slots = resident - experts.permanent
    return FixedAdjuster(experts, slots, slots)
