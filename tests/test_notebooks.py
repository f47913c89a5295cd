import os
import shutil

import pytest

from tests.project import ROOT

NOTEBOOKS = sorted(path.relative_to(ROOT) for path in (ROOT / "notebook").rglob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs(path, tmp_path):
    import nbclient
    import nbformat

    shutil.copytree(ROOT / "notebook", tmp_path / "notebook", ignore=shutil.ignore_patterns("built"))
    notebook = nbformat.read(tmp_path / path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": (tmp_path / path).parent}})
    client.execute(env=os.environ | {"PYTHONPATH": str(ROOT)})
    last = notebook.cells[-1].outputs
    if path.stem == "init-to-generate":
        assert "It bears cones." in "".join(output.text for output in last if output.get("name") == "stdout")
    else:
        assert "image/png" in last[-1].data
