"""Generated from contracts/proto by `make stubs`."""
