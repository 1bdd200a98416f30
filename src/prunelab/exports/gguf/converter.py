"""Running llama.cpp's `convert_hf_to_gguf.py`, which knows hundreds of architectures."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from prunelab.errors import InputError, shortened
from prunelab.files import user_path
from prunelab.probe.servers.process import FOLDER_VARIABLE
from prunelab.progress import Progress

SCRIPT = "convert_hf_to_gguf.py"
HOW_TO_GET = (
    "Get it with `git clone https://github.com/ggml-org/llama.cpp` and `pip install sentencepiece`, and put that "
    f"folder on PATH, or its build/bin in {FOLDER_VARIABLE}. Or give --template an unquantised GGUF file of the model."
)
OUTPUT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
POLL_SECONDS = 0.2


def find_converter() -> Path | None:
    """Look in the folder of llama.cpp's programs, in the checkout whose build/bin that is, and on PATH."""
    programs = os.environ.get(FOLDER_VARIABLE) or Path(shutil.which("llama-server") or "/").parent
    folder = user_path(programs).resolve()
    checkouts = folder.parents[1:2] if folder.name == "bin" else ()
    on_path = [Path(entry) for entry in os.get_exec_path() if Path(entry).is_absolute()]
    scripts = (place / SCRIPT for place in (folder, *checkouts, *on_path))
    # The script finds its own modules beside it, so a link to it must be followed.
    return next((script.resolve() for script in scripts if os.path.isfile(script)), None)  # noqa: PTH113 (never raises)


def convert(folder: Path, file: Path, dtype: torch.dtype, progress: Progress, *flags: str) -> None:
    """Convert the checkpoint in `folder` to `file`, or raise InputError with the converter's own reason."""
    if not (script := find_converter()):
        raise InputError(f"This model needs llama.cpp's converter, {SCRIPT}, which was not found. {HOW_TO_GET}")
    progress.stage("Converting with llama.cpp")
    draft = file.with_name(f"draft-{file.name}")
    line = [sys.executable, script, folder, "--outfile", draft, "--outtype", OUTPUT_TYPES[dtype], *flags]
    with tempfile.TemporaryFile("w+", errors="replace", dir=file.parent) as log:
        process = subprocess.Popen(list(map(str, line)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                progress.check_stop()
                time.sleep(POLL_SECONDS)
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        *earlier, last = [line.strip() for line in log if line.strip(" ^~\n")] or ["it gave no reason"]
    if last.isidentifier() and earlier:  # A bare AssertionError says less than the line that raised it.
        last = earlier[-1]
    if process.returncode:
        draft.unlink(missing_ok=True)
        raise InputError(
            f"llama.cpp's converter cannot convert this model: {shortened(last, 300).rstrip('.')}. Update llama.cpp, "
            "install any package that it names, or use --quantise W4A16 for vLLM."
        )
    draft.replace(file)
