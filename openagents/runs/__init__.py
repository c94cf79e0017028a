"""Runs that outlive their callers: starting and recovering them, and the handle on one."""
