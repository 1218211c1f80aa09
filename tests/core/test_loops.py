import platform
import subprocess
import sys

import pytest

# Each round frees 20 MB between buffers that stay, and the next asks for larger ones than those gaps.
FRAGMENTING_LOOP = """
import re, sys
import numpy as np
from sbg.core.loops import releasing_freed_memory

sizes = range(100_000, 120_000, 1000)
untouched = []
for size in releasing_freed_memory(sizes) if sys.argv[1] == "releasing" else sizes:
    freed = []
    for _ in range(200):
        freed.append(np.ones(size, np.uint8))
        untouched.append(np.empty(size, np.uint8))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the fault is glibc's")
def test_a_long_loop_does_not_hold_the_memory_that_it_freed():
    plain, released = (
        int(subprocess.check_output([sys.executable, "-c", FRAGMENTING_LOOP, loop]))
        for loop in ("plain", "releasing")
    )
    assert released < plain / 2
