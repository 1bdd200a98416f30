import subprocess
import sys

import pytest

TERMINATED_CHILD = """
import subprocess
from prunelab.worker import ArrayTask
ArrayTask().checkpoint("attempt", 0)
subprocess.check_call(["sh", "-c", "kill -TERM $$; echo requeued"])
"""


@pytest.mark.slow
def test_the_command_that_requeues_a_task_outlives_the_signal_that_it_causes():
    done = subprocess.run([sys.executable, "-c", TERMINATED_CHILD], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("requeued\n", "")
