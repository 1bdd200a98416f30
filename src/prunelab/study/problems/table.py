from prunelab.study.experiment import problem_of  # noqa: F401
