"""Things that graphs point at, each with one owner and an ordered release. Private."""
