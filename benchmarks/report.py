"""The figures of one run of the table, as they are printed, saved and drawn."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

COLUMNS = ("Job", "gpuarrays", "Peers", "Limits", "Share of the limit", "Largest difference")


@dataclass(frozen=True)
class Figure:
    name: str
    role: str
    """It is "ours", "peer" or "limit"."""
    value: float | None = None
    difference: float | None = None
    note: str = ""
    """If there is no value, why."""
    seconds: float = 0
    """What measuring it took."""

    @property
    def number(self) -> str:
        return (
            f"{float(f'{self.value:.3g}'):,g}"
            if self.value < 1e5
            else f"{round(self.value, -3):,.0f}"
        )

    def __str__(self) -> str:
        return (
            self.note if self.value is None else self.number + f" ({self.note})" * bool(self.note)
        )


@dataclass(frozen=True)
class Line:
    title: str
    unit: str
    figures: list[Figure]

    def speed(self, figure: Figure) -> float:
        """More is faster, whether the unit is a rate or a time."""
        return figure.value if "/" in self.unit else 1 / figure.value

    def measured(self, role: str) -> list[Figure]:
        """The fastest first."""
        found = [each for each in self.figures if each.role == role and each.value is not None]
        return sorted(found, key=self.speed, reverse=True)

    def cells(self) -> list[str]:
        def listed(role: str) -> str:
            named = (
                f"{each.name} " * (role != "ours") + str(each)
                for each in self.figures
                if each.role == role
            )
            return "; ".join(named)

        ours, limits = self.measured("ours"), self.measured("limit")
        share = f"{self.speed(ours[0]) / self.speed(limits[-1]):.0%}" if ours and limits else ""
        differences = [f"{each.difference:.2g}" for each in ours]
        differences += [
            f"{p.name} {p.difference:.2g}" for p in self.measured("peer") if p.difference
        ]
        return [
            f"{self.title}, {self.unit}",
            *map(listed, ("ours", "peer", "limit")),
            share,
            "; ".join(differences),
        ]


@dataclass(frozen=True)
class Report:
    setting: dict[str, str]
    lines: list[Line] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        lines = [
            Line(line["title"], line["unit"], [Figure(**each) for each in line["figures"]])
            for line in saved["lines"]
        ]
        return cls(saved["setting"], lines)
