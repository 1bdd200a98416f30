from prunelab.verdicts.limits import MET, Finding, all_of, on_classes, on_loss, on_speed, untested_warnings  # noqa
