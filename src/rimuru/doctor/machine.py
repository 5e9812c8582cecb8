"""This machine, measured, as the planner takes it."""

from dataclasses import replace

from rimuru.doctor.checks import Findings
from rimuru.engine.sizing.budget import DESKTOP_HEADROOM
from rimuru.engine.sizing.machine import MachineMemory
from rimuru.errors import StartupError
from rimuru.plan.machines import GB, MEASURED, THIS_MACHINE, Bus, Card, Disk, Machine, given_cpu


def measured_machine(found: Findings, memory: MachineMemory) -> Machine:
    rates, chosen = found.rates, found.chosen
    card = None
    if chosen is not None and rates.device_memory and found.flops and rates.bus:
        usable = min(chosen.free_bytes or chosen.total_bytes, chosen.total_bytes - DESKTOP_HEADROOM)
        card = Card(chosen.name, MEASURED, rates.device_memory, found.flops, usable)
    if not found.is_complete or (found.cards and card is None):
        raise StartupError(
            f"This machine could not be measured. {'. '.join(found.obstacles)}. "
            "Or describe it with --card, --bus, --cpu and --host-memory, without --this-machine"
        )
    # The planner's figure is what bus and CPU share.
    shared = max(rates.cpu or 0, rates.bus_and_cpu or 0, rates.bus or 0)
    threads = (rates.cpu_threads or 0) if rates.cpu else 0
    cpu = replace(given_cpu(shared / GB), name=THIS_MACHINE, source=MEASURED, threads=threads)
    bus = Bus(THIS_MACHINE, MEASURED, rates.bus) if rates.bus else Machine().bus
    disk = Disk(THIS_MACHINE, MEASURED, found.disk_rate) if found.disk_rate else Machine().disk
    return Machine(card, bus, cpu, memory, disk)
