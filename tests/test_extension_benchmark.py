import json
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks import extension


def test_no_key_of_the_test_is_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extension.write_vocabulary()
    test = extension.Test([32], trials=500, seed=0)
    extension.write_samples("rows.jsonl", extension.Phase(20, 21, 50, 40, 0), test, np.random.default_rng(0))
    texts = [json.loads(line)["text"] for line in Path("rows.jsonl").read_text().splitlines()]
    assert all(len(set(re.findall(r"\d+", text))) == 1 for text in texts)
    # Without the exclusion, about 11 keys would be shared.
    assert not {text[-5:] for text in texts} & {text[-5:] for text in extension.answered_prompts([32], [0], 500, 0)}


@pytest.mark.slow
def test_the_extension_benchmark(tmp_path):
    (run,) = extension.main(["--toy", "--seeds=1", f"--out={tmp_path}"])
    assert run == {name: {32: 0, 128: 0} for name in ("short", "exact", "truncated")}
    assert {path.name for path in tmp_path.iterdir()} == {"extension.json", "extension.png"}
