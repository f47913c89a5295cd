"""Real ranks that share a stream."""

import json
import signal

import pytest
from lightning.pytorch import Callback

from infctx.data.sources import blocks


class WritesSamples(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, *_):
        with open(f"samples-{trainer.global_rank}-of-{trainer.world_size}", "a") as file:
            print([sample.tokens.tolist() for sample in batch.samples], file=file)


def small_blocks():
    blocks.BLOCK_SIZE = 60


@pytest.mark.slow
def test_a_stopped_stream_resumes_on_another_number_of_ranks(project):
    def steps(rank, size):
        return (project.folder / f"samples-{rank}-of-{size}").read_text().splitlines()

    project.use_model("v7", vocab_size=256)
    (project.folder / "rows.jsonl").write_text("".join(json.dumps({"text": f"Row {n}"}) + "\n" for n in range(40)))
    project.config["data"] = {"source": "json", "source_data_dir": "rows.jsonl", "streaming": True}
    project.config["data"] |= {"streaming_shuffle_rows": 4, "dataloader_num_workers": 1}
    project.config["trainer"] |= {"target_batch_size": 6, "max_steps": 9}
    project.config["model"]["lr_init"] = 0.1
    writing = f"--trainer.callbacks+={__name__}.WritesSamples"
    project.fit(writing)
    assert len(expected := steps(0, 1)) == 9

    project.save_to("saved", ("Signal", {"number": int(signal.SIGTERM), "step": 5, "rank": 1}))
    project.start("ddp", writing, before=small_blocks).wait(128 + signal.SIGTERM)
    assert steps(0, 2) == steps(1, 2) == expected[:4]
    project.save_to("saved", ("Draw", {}))
    resumed = project.start("ddp", writing, "--auto-resume-ckpt-dir=auto", devices=3, before=small_blocks)
    assert "The stream continues after the 24 samples" in resumed.wait().output
    assert steps(0, 3) == steps(1, 3) == steps(2, 3) == expected[4:]
