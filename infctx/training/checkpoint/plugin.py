"""How Lightning writes, reads and removes a checkpoint file."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO

from infctx.training.checkpoint import storage
from infctx.weights.read import find_file, read_checkpoint
from infctx.weights.write import save_durably, staging_path, writing


class AtomicCheckpointIO(CheckpointIO):
    """Stages a file beside its target. Lightning's move from the temporary directory is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        staged = staging_path(path := Path(path))
        try:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                save_durably(checkpoint, staged)
            storage.publish(staged, path)
        finally:
            storage.discard(staged)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Never through Lightning's own loader, which runs any code that a file names."""
        return read_checkpoint(find_file(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        storage.remove(Path(path))
