"""The selection problems of a study: which units there are, what ranks them, and how a selection runs."""
