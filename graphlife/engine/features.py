"""What the adapters offer, by the names in their line at boot."""

CAPTURE = "capture"
RECAPTURE = "recapture"
PROFILING = "profiling"
CUSTOM_ALL_REDUCE = "custom all-reduce guard"
SLEEP = "sleep"
SHUTDOWN = "shutdown"
ALL_REDUCE = "all-reduce"
DCP = "DCP"

NEED_CAPTURE = (RECAPTURE, PROFILING, ALL_REDUCE, DCP)
