"""The words by which a reader tells our own output from the job's."""

# Around the report that `firstfault run` prints.
OPENING = "--- firstfault report ---"
CLOSING = "--- end of firstfault report ---"

MARK = "firstfault-probe"  # in each line of a probe's record
