"""gRPC handlers."""
