from prunelab.tasks.language_sets import language_evaluation_sets


def language_judges(task, sizes, max_drop, *, calibrates):  # type: ignore
    task.inputs = task.inputs.model_copy(update={"test_size": sizes.test, "development_size": sizes.development})
    return language_evaluation_sets(task, max_drop)
