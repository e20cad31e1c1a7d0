"""Arax beside its peers, as ratios measured in one run. docs/performance.md has the method."""
