"""The measurements. Timed ones take the arms in turns, so that noise falls on all alike."""
