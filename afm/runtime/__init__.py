"""What a process needs to serve or call the services: settings, gRPC, access control, HTTP and files."""
