"""What an account pays for the operator's tools.

A turn keeps a tariff under a Python tool's or a sandbox's name, under `SERVER.TOOL` for one tool of an
MCP server, and under `SERVER.` for that server's other tools.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal

from ..contracts.config import Config
from ..contracts.money import SECONDS, TOOL_CALLS, Price, Tariff


def tariffs(
    config: Config, names: Iterable[str], markup_percent: Decimal, plan: Mapping[str, Decimal]
) -> dict[str, Tariff]:
    """For the tools and servers of these names. `plan` has its own prices, in dollars."""

    def tariff(cost: Decimal, own: Decimal | None, meter: str = TOOL_CALLS) -> Tariff:
        rates = {} if own is None else {meter: own.scaleb(6)}
        return Tariff({"": Price({meter: cost.scaleb(6)})}, markup_percent, plan_rates=rates)

    found = {}
    for name in names:
        if (function := config.tools.get(name)) and (function.price or plan.get(name)):
            found[name] = tariff(function.price, plan.get(name))
        if (box := config.sandboxes.get(name)) and (box.price_per_second or plan.get(name)):
            found[name] = tariff(box.price_per_second, plan.get(name), SECONDS)
        if server := config.mcp.get(name):
            costs = {f"{name}.": server.price} | {
                f"{name}.{tool}": rules.price
                for tool, rules in server.tools.items()
                if "price" in rules.model_fields_set
            }
            own = {key: price for key, price in plan.items() if key.startswith(f"{name}.")}
            if any([*costs.values(), *own.values(), plan.get(name)]):
                found |= {
                    key: tariff(costs.get(key, server.price), own.get(key, plan.get(name)))
                    for key in costs | own
                }
    return found


def find(known: Mapping[str, Tariff], billed_as: str, server: str) -> Tariff | None:
    """None for a tool that costs nobody anything."""
    tariff = known.get(billed_as) or (known.get(f"{server}.") if server else None)
    is_priced = tariff and any([*tariff.prices[""].rates.values(), *tariff.plan_rates.values()])
    return tariff if is_priced else None
