"""The job ledger's RPCs, each of which is one transaction."""

from afm.ports import ledger as port
from afm_services.store.database.connection import Database
from afm_services.store.ledger import jobs, leases, results


class LedgerService:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def start_job(self, request: port.StartJobRequest) -> port.StartJobResponse:
        return await self._database.write(jobs.start, request)

    async def get_job(self, request: port.JobRequest) -> port.GetJobResponse:
        return await self._database.read(jobs.describe, request)

    async def queue_items(self, request: port.QueueItemsRequest) -> None:
        await self._database.write(leases.add, request)

    async def watch_job(self, request: port.WatchJobRequest) -> port.WatchJobResponse:
        return await self._database.write(leases.watch, request)

    async def stop_job(self, request: port.StopJobRequest) -> None:
        await self._database.write(jobs.stop, request)

    async def delete_job(self, request: port.JobRequest) -> None:
        await self._database.write(jobs.delete, request)

    async def claim_items(self, request: port.ClaimItemsRequest) -> port.ClaimItemsResponse:
        return await self._database.write(leases.claim, request)

    async def put_results(self, request: port.PutResultsRequest) -> None:
        await self._database.write(results.put, request)

    async def get_results(self, request: port.GetResultsRequest) -> port.GetResultsResponse:
        return await self._database.read(results.get, request)
