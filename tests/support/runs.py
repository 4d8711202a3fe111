"""Runs a recipe's stages, or a gRPC server with chosen services, inside the test's own process."""

from contextlib import asynccontextmanager

from afm.client.connection import connect
from afm.recipe.loading import load_recipe
from afm.runtime.grpc.server import Server
from afm_trainers.core.run import Run
from tests.support.command import TINY_RUN


class RecordedProgress:
    def __init__(self):
        self.messages = []
        self.say = self.messages.append

    def start(self, stage):
        pass

    def update(self, done, total, note=""):
        pass

    def finish(self, stage, result, reused):
        pass


def run_on(platform, *settings, command=TINY_RUN):
    recipe = load_recipe(command[1], [*command[3::2], *settings])
    return Run(recipe, platform.services, platform.artifacts, RecordedProgress(), platform.settings, platform.address)


@asynccontextmanager
async def serving(**implementations):
    """A real server for just these services. Yields it and its clients."""
    server = Server()
    for name, implementation in implementations.items():
        server.add(name, implementation)
    await server.start()
    try:
        async with connect(server.address) as services:
            yield server, services
    finally:
        await server.stop(0)


@asynccontextmanager
async def stopped_services():
    """Clients of a server of our own that has been stopped."""
    async with serving() as (server, services):
        await server.stop(0)
        yield services
