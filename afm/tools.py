"""The tools as a model sees them: a call in, text out."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from afm.errors import AfmError, InvalidInput, Outage
from afm.fences import runnable_code
from afm.habits import ToolHabits, ToolName
from afm.ports.crawl import CrawlRequest
from afm.ports.sandbox import ExecuteRequest, ExecutionStatus
from afm.ports.search import Hit, SearchRequest
from afm.ports.services import Services
from afm.records import DEFAULT_PROJECT, checked
from afm.trajectory import ToolCall
from afm.upstream import Upstream

_REQUIRED_ARGUMENT = {ToolName.SEARCH: "query", ToolName.CRAWL: "url", ToolName.CODE: "code"}
CODE_FAILURES = {
    ExecutionStatus.FAILED: "The code failed.",
    ExecutionStatus.TIME_LIMIT: "The code ran out of time.",
    ExecutionStatus.MEMORY_LIMIT: "The code ran out of memory.",
    ExecutionStatus.OUTPUT_LIMIT: "The code printed too much and was stopped.",
    ExecutionStatus.PROCESS_LIMIT: "The code started too many processes or threads.",
    ExecutionStatus.DISK_LIMIT: "The code ran out of disk space.",
}

_ToolRequest = SearchRequest | CrawlRequest | ExecuteRequest


@dataclass(frozen=True)
class Toolbox:
    services: Services
    habits: ToolHabits
    project: str = DEFAULT_PROJECT
    run: str = ""
    corpus: str = ""
    """Replaces the corpus that the habits name."""
    upstream: Upstream = field(default_factory=Upstream)

    def check(self, call: ToolCall) -> ToolCall:
        """The call, with an error if the model wrote one that cannot be run."""
        if not call.error:
            try:
                self._request_for(call)
            except InvalidInput as error:
                return call.model_copy(update={"error": str(error)})
        return call

    async def result_of(self, checked_call: ToolCall) -> str:
        """Raises Outage if a service fails, a missing corpus included: the model is not to blame for that."""
        if checked_call.error:
            return f"Error: {checked_call.error}"
        try:
            match self._request_for(checked_call):
                case SearchRequest() as request:
                    return await self._search(request)
                case CrawlRequest() as request:
                    return await self._crawl(request)
                case ExecuteRequest() as request:
                    return await self._execute(request)
        except AfmError as error:
            raise Outage(f"{checked_call.name}: {error}") from error

    def _request_for(self, call: ToolCall) -> _ToolRequest:
        if call.name not in self.habits.offered:
            raise InvalidInput(f"There is no such tool. The tools are: {', '.join(self.habits.offered) or 'none'}.")
        tool, arguments = ToolName(call.name), json.loads(call.arguments_json)
        value = arguments.get(_REQUIRED_ARGUMENT[tool])
        if not isinstance(value, str):
            raise InvalidInput(f"{tool} needs the string argument {_REQUIRED_ARGUMENT[tool]}.")
        scope: dict[str, object] = {"project": self.project, "run": self.run}
        if tool is ToolName.CODE:
            return checked(ExecuteRequest, {**scope, "code": runnable_code(value)})
        scope |= {"corpus": self.corpus or self.habits.corpus, "upstream": self.upstream}
        if tool is ToolName.CRAWL:
            wanted = {"urls": [value.strip()], "query": arguments.get("query", "")}
            return checked(CrawlRequest, {**scope, **wanted, "max_characters": self.habits.page_characters})
        sizes = {"limit": self.habits.search_results, "snippet_characters": self.habits.snippet_characters}
        return checked(SearchRequest, {**scope, "query": value, **sizes})

    async def _search(self, request: SearchRequest) -> str:
        hits = (await self.services.search.search(request)).hits
        return "\n".join(numbered_hits(hits)) or "No results."

    async def _crawl(self, request: CrawlRequest) -> str:
        (page,) = (await self.services.crawl.crawl(request)).pages
        return f"Error: {page.error}" if page.error else f"[{page.title}]({page.url})\n{page.text}"

    async def _execute(self, request: ExecuteRequest) -> str:
        result = await self.services.sandbox.execute(request)
        if result.status is ExecutionStatus.OK:
            return result.stdout.rstrip() or "The code printed nothing."
        parts = (f"Error: {CODE_FAILURES[result.status]}", result.stdout.rstrip(), result.stderr.rstrip())
        return "\n".join(filter(None, parts))


def numbered_hits(hits: Iterable[Hit]) -> list[str]:
    entries = []
    for number, hit in enumerate(hits, 1):
        lines = (hit.date and f"Date published: {hit.date}", hit.source and f"Source: {hit.source}", hit.snippet)
        entries.append("\n".join([f"{number}. [{hit.title}]({hit.url})", *filter(None, lines)]))
    return entries
