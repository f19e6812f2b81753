"""Agreement between ranks, by votes in the group's store: no collective that could hang."""
