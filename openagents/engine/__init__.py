"""Runs agents: the loop, and the effects that it performs, journals and replays."""
