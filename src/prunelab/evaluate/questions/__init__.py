"""Questions with answers: their wrong options, and how an output is graded."""
