"""The shop's tools. Workers import this module, which lies beside the configuration."""

from turngate.tools import ToolContext, ToolError

ORDERS = {"A-1001": {"item": "kettle", "paid_cents": 4900}}


def find_order(order_id: str) -> dict:
    """Look an order up."""
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


def refund(order_id: str, cents: int, context: ToolContext) -> str:
    """Refund some or all of an order."""
    if not 0 < cents <= find_order(order_id)["paid_cents"]:
        raise ToolError("That is not within what was paid.")
    # A real shop would give this key to its payment provider.
    return f"Refunded {cents} cents under key {context.idempotency_key}."
