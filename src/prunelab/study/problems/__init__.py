"""The selection problems that a study can take: which units there are, what ranks them, and how a selection runs."""
