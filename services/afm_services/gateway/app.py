"""The HTTP routes."""

from datetime import UTC, datetime
from typing import Any

import grpc
from fastapi import FastAPI, Response, status
from grpc_health.v1 import health_pb2, health_pb2_grpc

from afm.runtime.contracts import CONTRACTS

_HEALTH_DEADLINE_SECONDS = 2


def build_app(channel: grpc.aio.Channel) -> FastAPI:
    app = FastAPI(title="afm-platform", docs_url=None, redoc_url=None, openapi_url=None)
    health_service: Any = health_pb2_grpc.HealthStub(channel)

    async def is_serving(service: str) -> bool:
        try:
            reply = await health_service.Check(
                health_pb2.HealthCheckRequest(service=service), timeout=_HEALTH_DEADLINE_SECONDS
            )
        except grpc.aio.AioRpcError:
            return False
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    @app.get("/health")
    async def health(response: Response) -> dict[str, object]:
        """200 while the gRPC server takes calls. A machine without nsjail is healthy, and shows its sandbox as down."""
        ready = await is_serving("")
        response.status_code = status.HTTP_200_OK if ready else status.HTTP_503_SERVICE_UNAVAILABLE
        return {
            "status": "healthy" if ready else "unavailable",
            "timestamp": datetime.now(UTC).isoformat(),
            "services": {name: ready and await is_serving(contract.full_name) for name, contract in CONTRACTS.items()},
        }

    return app
