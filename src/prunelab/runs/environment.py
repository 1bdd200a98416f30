"""What a worker inherits from whoever starts it. A run is served only by a worker that has its starter's."""

import os
import re
import sys
import threading

from prunelab.files import code_fingerprint, digest

# They tell one shell from the next, and change no run.
OF_THE_SHELL = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|(SSH|TMUX|TERM|XDG_SESSION|PYTEST)(_\w+)?"
)
SET_BY_JOBLIB = "KMP_INIT_AT_FORK"  # as it is imported to count the cores
_UMASK = threading.Lock()


def environment_fingerprint() -> str:
    """A hash, since the variables may hold tokens."""
    variables = {name: value for name, value in os.environ.items() if not OF_THE_SHELL.fullmatch(name)}
    variables.pop(SET_BY_JOBLIB, None)
    if "PYTHONPATH" in variables:  # a relative entry means another folder to each starter
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    with _UMASK:  # it can be read only by setting it
        os.umask(mask := os.umask(0o077))
    return digest(sys.executable, code_fingerprint(), mask, variables)
