"""The thread simulator: runs a lowered program as the GPU would, and checks it by happens-before.

`code` compiles the program and `tasks` schedules it. `meanings` says what each instruction does. `clocks` tracks what
happens before what, and `shadow` holds every access to that order.
"""

from emmy.cpu.sim.launch import simulate
from emmy.cpu.sim.report import Counts, Report

__all__ = ["Counts", "Report", "simulate"]
