"""Threads, event loops and queues: what lets a runtime be used from anywhere without stalling."""
