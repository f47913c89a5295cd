import platform
import subprocess
import sys

import pytest

# In a process of its own, since the setting cannot be undone.
KEEP_AND_RELEASE = """
import torch
from infctx.ops.host_memory import trim_heap, resident_memory, reuse_memory

reuse_memory()
torch.ones(100)
start = resident_memory()
torch.ones(50_000_000)
kept = resident_memory() - start
trim_heap()
print(kept, resident_memory() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
def test_a_freed_tensor_s_pages_stay_until_they_are_released():
    command = [sys.executable, "-c", KEEP_AND_RELEASE]
    kept, left = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert kept > 190e6
    assert left < 10e6
