"""With this folder on PYTHONPATH, every process finds STAND_IN_RAM_GIB available, whatever the host has."""

import os

from strata_vllm.device import machine

machine.available_ram = lambda: int(os.environ["STAND_IN_RAM_GIB"]) << 30
