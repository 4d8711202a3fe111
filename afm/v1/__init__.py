"""The gRPC contracts, generated from protos/afm/v1."""
