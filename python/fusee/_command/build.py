"""`fusee build NAME_OR_FOLDER`."""

import json
import os
import sys
import time
from pathlib import Path


def build(
    name: str,
    output: str,
    targets: list[str],
    quantize: str,
    keep_exact: list[str],
    is_quiet: bool,
    as_json: bool,
    task: str | None = None,
    trusts_code: bool = False,
) -> None:
    start, path = time.perf_counter(), Path(output or f"{Path(os.path.abspath(name)).name}.fusee")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}.")

    def show(step: str) -> None:
        if not is_quiet:
            print(f"{time.perf_counter() - start:5.1f} s  {step}", file=sys.stderr)

    show(f"loading {name}")
    from fusee._tasks.checkpoints import load_checkpoint
    from fusee._tasks.export import export_task

    task, model, tokenizer = load_checkpoint(name, task, trusts_code, is_quiet)
    options = {"target": targets or None, "quantize": quantize or None} | (
        {"keep_exact": keep_exact} if keep_exact else {}
    )
    error = export_task(model, tokenizer, task, path, options, show)
    size, seconds = path.stat().st_size, time.perf_counter() - start
    if as_json:
        print(
            json.dumps({"output": str(path), "task": task, "bytes": size, "seconds": seconds, "error_in_check": error})
        )
    else:
        print(f"Wrote {path} ({size / 1e6:.1f} MB), to {task}, in {seconds:.1f} s.")
        print(
            "It cannot run on this machine, and was not checked."
            if error is None
            else f"It differs from eager by {error:.2g}."
        )
