"""The example notebook, in a real Jupyter kernel."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def test_the_notebook_runs_and_shows_one_progress_bar(base, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(REPOSITORY / "example/notebook.ipynb", as_version=4)
    [parameters] = [cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]]
    parameters.source += f"\nmodel_name, max_steps = {str(base)!r}, 3"
    client = nbclient.NotebookClient(notebook, timeout=300, startup_timeout=180)
    environment = {"PYTHONPATH": str(REPOSITORY), "IPYTHONDIR": str(tmp_path / "ipython")}
    client.execute(cwd=str(tmp_path), env=os.environ | environment)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    [progress] = [output.data for output in outputs if output.output_type == "display_data"]
    assert '<progress value="3" max="3">' in progress["text/html"]
    text = "".join(output.text for output in outputs if output.output_type == "stream")
    assert "saved checkpoints/checkpoint_000003" in text
    assert "step 2/3" not in text and "\x1b" not in text
    results = [output.data["text/plain"] for output in outputs if "execution_count" in output]
    assert "exact_match" in results[1] and "tuned" in results[2]
