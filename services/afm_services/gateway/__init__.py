"""The HTTP gateway, which turns its routes into gRPC calls to the services."""
