"""One agent's view of a game as a `gymnasium.Env`."""

from marlenv.interop.gymnasium._agent_env import AgentEnv
from marlenv.interop.gymnasium._threads import agent_envs

__all__ = ["AgentEnv", "agent_envs"]
