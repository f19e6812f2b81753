"""From the logs of all ranks to a diagnosis. It needs no torch. Private."""
