"""Keeps a test that runs on every stack within CI's time."""

import pytest


def in_ci_only_on(*releases):
    """The test gets a `tier`: "ci" on these releases, and "weekly" on every stack."""
    tiers = [
        pytest.param("ci", marks=pytest.mark.releases(f"=={each}"), id="ci") for each in releases
    ]
    return pytest.mark.parametrize(
        "tier", [*tiers, pytest.param("weekly", marks=pytest.mark.weekly)]
    )
