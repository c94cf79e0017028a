"""The loop, its effects and the journal that they are written to."""
