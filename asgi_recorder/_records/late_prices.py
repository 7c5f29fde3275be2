"""A cost for a record of a file that has none."""

from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects import dialect_for_reply, dialect_named, facts
from asgi_recorder._dialects.providers import is_local_engine, provider_at, sale_of
from asgi_recorder._records.billing import Billing
from asgi_recorder._records.record import Stored
from asgi_recorder._records.stats import counts_of


class Pricing(Billing):
    """The same prices, for a record that has lost its headers."""

    def priced(self, stored: Stored) -> Stored:
        """A stored cost never changes."""
        fields = stored.fields()
        if fields["cost"] is not None or fields["state"] == "in_flight":
            return stored
        if (cost := self._cost(stored, fields)) is None:
            return stored
        fields["cost"] = round(cost, 12)
        return Stored(fields, stored.request, stored.response, stored.error, stored.annotations, stored.config)

    def _cost(self, stored: Stored, fields: dict[str, Any]) -> float | None:
        tokens = counts_of(fields["tokens"])
        if tokens["input"] is None and tokens["output"] is None:
            return None
        reply = jsonlib.loads_object(stored.response or b"")
        dialect = dialect_for_reply(dialect_named(fields["api"]), reply)
        answered_as = facts(dialect, reply).model
        models = tuple(name for name in (stored.model, answered_as) if name)
        if self._prices and (cost := self._prices.cost(models, tokens)) is not None:
            return cost

        # A record lacks the headers by which some local engines are known. But only an engine gives a `config`, and
        # unless the address names a provider, the name that the client asked for is no evidence.
        path, upstream = fields["url"], fields["upstream"]
        if self.price_list is None or stored.config or is_local_engine(path, upstream, reply, {}):
            return None
        if not provider_at(path, upstream):
            models = (answered_as,) if answered_as else ()
        sale = sale_of(path, upstream, models, dialect.provider)
        apart, tier = dialect.billed_apart(reply), dialect.price_tier(reply)
        return self.price_list.cost(sale, tokens, apart, tier, stored.started_at)
