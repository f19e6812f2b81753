"""What every adapter offers, by the names in its line at boot."""

CAPTURE = "capture"
CUSTOM_ALL_REDUCE = "custom all-reduce guard"
SLEEP = "sleep"
SHUTDOWN = "shutdown"
ALL_REDUCE = "all-reduce"
DCP = "DCP"
