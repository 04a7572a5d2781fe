"""An agent is handed everything that it uses by the session that owns it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prime.agent.budget import Budget
from prime.agent.config import AgentConfig
from prime.agent.extension import AgentContext
from prime.agent.persistent_kernel import WorkspaceScans
from prime.agent.spending_limits import SpendingMeter
from prime.models.model import Model
from prime_kernels.providers import KernelProvider


@dataclass(frozen=True)
class AgentResources:
    """The resources are an agent's configuration, log, kernels, models and budget."""

    config: AgentConfig
    context: AgentContext
    provider: KernelProvider
    scans: WorkspaceScans
    models: Callable[[], Sequence[Model]]  # the agent's model, and then its fallbacks
    model_named: Callable[[str], Model]  # for a cell that names another
    budget: Budget
    meter: SpendingMeter
    keep_text: Callable[[str], str]  # stores a long message, and returns its file's path
