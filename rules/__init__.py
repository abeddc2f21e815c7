"""Pure decisions on frozen values: no I/O, no clocks, and no argument is changed."""
