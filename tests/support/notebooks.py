"""Runs the notebooks: at full size and in place, or with --quick at a reduced size and without saving."""

import os
import sys

import nbformat
from nbclient import NotebookClient

from tests.support.tools import ROOT


def run(path, quick):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=1800, record_timing=False, coalesce_streams=True).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs), f"{path.name} drew nothing"
    if quick:
        return
    for cell in notebook.cells:
        # KeOps announces that there is no GPU, and progress bars mean nothing once saved.
        cell.get("outputs", [])[:] = [
            output
            for output in cell.get("outputs", ())
            if output.get("name") != "stderr"
            and "[KeOps]" not in output.get("text", "")
            and "safefit:" not in str(output.get("data", {}).get("text/plain"))
        ]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    quick, names = "--quick" in sys.argv, [name for name in sys.argv[1:] if name != "--quick"]
    os.environ["QUICK"] = "1" * quick
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        if not names or path.stem in names:
            run(path, quick)
            print(f"{path.name} ran", flush=True)
