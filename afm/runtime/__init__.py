"""Settings, and what every gRPC client and server needs."""
