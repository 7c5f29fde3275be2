"""The JSON of a run's findings, in words."""

from typing import NamedTuple

from asgi_recorder._exports.figures import Json, counted, dollars, listed


class Finding(NamedTuple):
    kind: str
    id: str
    """Of the exchange to look at."""
    number: int | None
    message: str
    """It has recorded text."""
    waste: str

    @classmethod
    def of(cls, finding: Json, number: int | None = None) -> "Finding":
        tokens = finding["tokens"] and counted(finding["tokens"], "token")
        waste = listed(dollars(finding["cost"]), tokens)
        return cls(finding["kind"], finding["id"], number, finding["message"], waste and f"Wasted: about {waste}.")

    @property
    def place(self) -> str:
        return f"exchange {self.number} ({self.id})" if self.number else self.id

    @property
    def in_words(self) -> str:
        """All but its kind."""
        return " ".join(filter(None, (self.message, self.waste, f"See {self.place}.")))
