"""What upstream's source must show before a patch is left out.

A missing symbol is never enough, since it may only have been renamed. Evidence names the code that
is there instead, or shows that a whole package knows nothing of the feature.
"""

from dataclasses import dataclass

from dsv4_patch.overlay.seams import Seam


@dataclass(frozen=True)
class Has:
    """A symbol exists, and holds one of these statements if any are given. See `statements`."""

    seam: Seam
    forms: tuple[str, ...]

    def __str__(self) -> str:
        return f"`{self.forms[0]}` in {self.seam}" if self.forms else str(self.seam)


@dataclass(frozen=True)
class Lacks:
    seam: Seam


@dataclass(frozen=True)
class NeverMentions:
    """A package or module exists, and none of its files has this word in any letter case."""

    package: str
    word: str


def has(symbol: str, *forms: str) -> Has:
    return Has(Seam.parse(symbol), forms)


def lacks(symbol: str) -> Lacks:
    return Lacks(Seam.parse(symbol))


class Evidence:
    """A conclusion about a build, which holds if all its conditions do. List cheap ones first."""

    def __init__(self, conclusion: str, *conditions: Has | Lacks | NeverMentions) -> None:
        if all(isinstance(each, Lacks) for each in conditions):
            raise ValueError(f"missing symbols alone cannot show that {conclusion}")
        self.conclusion = conclusion
        self.conditions = conditions
