"""Run with an earlier release, this prints a pickle of used tools, each with its next batch and the result."""

import copy
import pickle
import sys

import marlenv

if __name__ == "__main__":
    batch = marlenv.VectorEnv("tictactoe_v3", 2, seed=0).rollout(20, break_when_any_done=False)
    tools = [marlenv.AgentTransitions("player"), marlenv.EpisodeStats()]
    for tool in tools:
        tool(batch[:, :3])
    rest = batch[:, 3:].clone()
    sys.stdout.buffer.write(pickle.dumps([(tool, rest, copy.deepcopy(tool)(rest)) for tool in tools]))
