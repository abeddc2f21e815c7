"""An operator's tool that acts for each user. Workers import it from beside the configuration."""

from turngate.tools import CredentialRefused, ToolContext, ToolError

# Stands in for a carrier's API, which shows each customer's parcels to that customer's token.
PARCELS = {"demo-token": {"P-77": "delivered on Monday, with a dent in the box"}}


def track_parcel(parcel_id: str, context: ToolContext) -> str:
    """Ask the carrier where one of the customer's parcels is."""
    if context.credential not in PARCELS:
        raise CredentialRefused
    if parcel_id not in PARCELS[context.credential]:
        raise ToolError(f"The carrier knows no parcel {parcel_id}.")
    return PARCELS[context.credential][parcel_id]
