"""An adjuster that will not leave the pool alone."""

import random

from rimuru.memory.adjuster import Adjuster


class Restless(Adjuster):
    """Changes the slot count in every step that runs tokens, wherever another count is possible.

    Counts run from the floor to the most that the wrapped policy allows, so a fixed split moves too.
    Admission and the idle state stay the wrapped policy's.
    """

    def __init__(self, adjuster, seed):
        super().__init__(adjuster.experts, adjuster.least_slots, adjuster.most_slots)
        self._adjuster = adjuster
        self._random = random.Random(seed)

    def wanted_slots(self, pressure):
        counts = range(self.experts.floor, min(self.most_slots, pressure.room) + 1)
        others = [count for count in counts if count != pressure.slots]
        if pressure.busy and others:
            return self._random.choice(others)
        return self._adjuster.wanted_slots(pressure)
