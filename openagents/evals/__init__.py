"""Runs agents over cases, scores the answers, and says how far the figures can be trusted."""

from openagents.evals.checks import called, judge
from openagents.evals.experiment import evaluate
from openagents.evals.playback import cases_from_sessions
from openagents.evals.report import Report

__all__ = ["evaluate", "Report", "called", "judge", "cases_from_sessions"]
