"""Pure decisions, without I/O or clocks."""
