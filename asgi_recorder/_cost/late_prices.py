"""A cost for a record of a file that has none."""

from typing import Any

from asgi_recorder._apis import DIALECTS, dialect_for_reply, dialect_named, facts
from asgi_recorder._apis.bills import Cost, measures_in
from asgi_recorder._apis.providers import is_local_engine, provider_at
from asgi_recorder._apis.sales import sale_of
from asgi_recorder._common import jsonlib
from asgi_recorder._cost.billing import CUT_SHORT, Billing, Charge, Use
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import counts_of


def may_lack_price() -> str:
    """A condition in SQL for the records that `priced` may give a cost."""
    measured = ", ".join(f"'{name}'" for name, dialect in DIALECTS.items() if dialect.measures({}, {}))
    return f"cost IS NULL AND (input_tokens > 0 OR output_tokens > 0 OR (input_tokens IS NULL AND api IN ({measured})))"


class Pricing(Billing):
    """The same prices, for a record that has lost its headers."""

    def priced(self, stored: Stored) -> Stored:
        """A stored cost never changes."""
        fields = stored.fields()
        if fields.get("cost") is not None or fields["state"] == "in_flight":
            return stored
        tokens = counts_of(fields.get("tokens"))
        # Counts of 0 mean that another record of the same call has the cost.
        is_measured = tokens["input"] is None and measures_in(fields.get("usage"))
        if not self.has_prices or not (any(tokens.values()) or is_measured):
            return stored
        charge = self._charge(stored, fields)
        if charge.cost.dollars is None:
            return stored
        fields.pop("cost_missing", None)
        return stored.with_fields(fields | charge.fields())

    def _charge(self, stored: Stored, fields: dict[str, Any]) -> Charge:
        tokens, reply = (
            fields.get("tokens") and counts_of(fields["tokens"]),
            jsonlib.loads_object(stored.response or b""),
        )
        dialect = dialect_for_reply(dialect_named(fields["api"]), reply)
        answered_as = facts(dialect, reply).model
        models, sale = tuple(name for name in (stored.model, answered_as) if name), None

        # A record lacks the headers by which some local engines are known. But only an engine gives a `config`, and
        # unless the address names a provider, the name that the client asked for is no evidence.
        path, upstream = fields["url"], fields.get("upstream") or fields.get("proxy_to")
        sold = models if provider_at(path, upstream) else (answered_as,) if answered_as else ()
        if self.uses_list and sold and not stored.config and not is_local_engine(path, upstream, reply, {}):
            sale = sale_of(path, upstream, sold, dialect.provider)
        is_cut_short = fields.get("streamed") and fields["state"] != "completed" and not fields.get("finish_reason")
        is_cut_short = bool(is_cut_short or CUT_SHORT in (fields.get("cost_missing") or ""))
        measures = measures_in(fields.get("usage"))
        charge = self.charge_for(Use(dialect, reply, tokens, measures, models, sale, stored.started_at, is_cut_short))
        if reply or not tokens or charge.cost.dollars is None:
            return charge
        missing = (*charge.cost.missing, "any tools or tier, since the reply was not kept")
        return charge._replace(cost=Cost(charge.cost.dollars, missing))
