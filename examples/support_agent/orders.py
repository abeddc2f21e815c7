"""The shop's own backend, as a tool worker. Run as many as you like."""

from turngate.client import Client, ToolContext

ORDERS = {"A-1001": {"customer": "ada", "item": "kettle", "paid_cents": 4900, "parcel": "P-77"}}


def order_status(order_id: str, context: ToolContext) -> dict:
    """Look one of the customer's orders up."""
    order = ORDERS.get(order_id)
    if not order or order["customer"] != context.user or context.has_other_user:
        raise LookupError(f"this customer has no order {order_id}")
    return order


def refund(order_id: str, cents: int, context: ToolContext) -> str:
    """Refund some or all of an order."""
    if not 0 < cents <= order_status(order_id, context)["paid_cents"]:
        raise ValueError("that is not within what was paid")
    # A real shop would give this key to its payment provider.
    return f"Refunded {cents} cents under key {context.idempotency_key}."


if __name__ == "__main__":
    with Client() as client:
        client.serve([refund, order_status])
