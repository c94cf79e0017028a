"""The arithmetic of a report. The unit is the case, since the repeats of one case are not independent."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)


def rate_interval(rates: Sequence[float], repeats: int) -> tuple[float, float]:
    """Wilson's interval, for the number of independent trials that the cases' pass rates are worth."""
    cases, mean = len(rates), fmean(rates)
    # The spread as a share of the most there can be. Half a case of doubt keeps a few that agree from looking sure.
    share = (sum((rate - mean) ** 2 for rate in rates) + 0.5) / (cases * mean * (1 - mean) + 0.5)
    trials = min(cases / share, cases * repeats)
    centre = (mean * trials + Z**2 / 2) / (trials + Z**2)
    reach = Z * sqrt(mean * (1 - mean) * trials + Z**2 / 4) / (trials + Z**2)
    return max(min(centre - reach, mean), 0.0), min(max(centre + reach, mean), 1.0)


def difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Agresti and Min's interval for pairs: half a case is added for each of the four ways that a pair can go."""
    cases, mean = len(differences) + 2, fmean(differences)
    centre = sum(differences) / cases
    reach = Z * sqrt(((sum(each**2 for each in differences) + 1) / cases - centre**2) / cases)
    return max(min(centre - reach, mean), -1.0), min(max(centre + reach, mean), 1.0)


def pass_hat_k(passes: Sequence[int], repeats: int) -> dict[int, float]:
    """By k, the chance that k trials of a case all pass."""
    return {k: fmean(comb(count, k) / comb(repeats, k) for count in passes) for k in range(1, repeats + 1)}
