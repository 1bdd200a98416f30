from prunelab.evaluate.reference import general_text_drift


class GeneralDistance:
    def __init__(self, task):  # type: ignore
        where = task.workspace
        self.of = general_text_drift(task.original, task.tokenizer, task.sample_window, where.device, where.progress)
