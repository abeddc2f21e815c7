"""Money: holds, settlement, limits and the ledger."""
