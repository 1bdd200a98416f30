from prunelab.evaluate.reference import ReferenceOutputs


class Distance:
    def __init__(self, task, examples, progress):  # type: ignore
        self.of = ReferenceOutputs(task.original, examples, task.workspace.device, progress).distances
