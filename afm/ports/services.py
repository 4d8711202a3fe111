"""One client of each service, as a single value that callers pass around."""

from dataclasses import dataclass

from afm.ports.access import Access
from afm.ports.agent import Agent
from afm.ports.crawl import Crawl
from afm.ports.environment import Environments
from afm.ports.ledger import Ledger
from afm.ports.metrics import MetricsStore
from afm.ports.model import Model
from afm.ports.notes import Notes
from afm.ports.requests import Requests
from afm.ports.reward import Reward
from afm.ports.rollouts import Rollouts
from afm.ports.routes import Routes
from afm.ports.runs import Runs
from afm.ports.sandbox import Sandbox
from afm.ports.search import Search
from afm.ports.store import Store
from afm.ports.tools import Tools


@dataclass(frozen=True)
class Services:
    model: Model
    agent: Agent
    rollouts: Rollouts
    search: Search
    crawl: Crawl
    sandbox: Sandbox
    reward: Reward
    store: Store
    ledger: Ledger
    metrics: MetricsStore
    runs: Runs
    routes: Routes
    requests: Requests
    notes: Notes
    tools: Tools
    environment: Environments
    access: Access
