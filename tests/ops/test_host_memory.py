import platform
import subprocess
import sys

import pytest

from infctx.ops import host_memory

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


def test_the_heap_is_trimmed_when_it_grows_and_not_while_it_is_steady(monkeypatch):
    trimmer, trimmed_at = host_memory.HeapTrimmer(), []
    for resident in (400, 500, 505, 520, 540, 700, 690, 710, 500, 720, 740, 690, 720):
        monkeypatch.setattr(host_memory, "resident_memory", lambda now=resident: now)
        monkeypatch.setattr(host_memory, "trim_heap", lambda now=resident: trimmed_at.append(now))
        trimmer.before_pass()
    assert trimmed_at == [400, 500, 540, 700, 740]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
def test_a_freed_tensor_s_pages_stay_until_they_are_released():
    command = [sys.executable, "-c", KEEP_AND_RELEASE]
    kept, left = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert kept > 190e6
    assert left < 10e6
