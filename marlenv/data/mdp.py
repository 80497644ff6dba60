"""From one step to the input of the next."""

from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError
from marlenv.data.groups import ROOT_KEYS
from marlenv.data.tensors import flatten, nest, require_tensordict


def step_mdp(tensordict: TensorDictBase) -> TensorDict:
    """The input that follows a step: a copy of its `"next"`, without the rewards.

    Args:
        tensordict: What `env.step` returned, or one step of a rollout.
    """
    require_tensordict(tensordict, "The input of step_mdp")
    following = tensordict.get("next", None)
    if following is None:
        raise ArgumentError("The TensorDict has no 'next'. Pass step_mdp what env.step returned.")
    sizes = group_sizes(following)
    tensors = {
        key: value.clone() for key, value in flatten(following).items() if key[1:] != ("reward",) or key[0] not in sizes
    }
    names = following.names if any(following.names) else None
    return nest(tensors, following.batch_size, sizes, following.device, names)


def group_sizes(tensordict: TensorDictBase) -> dict[str, int]:
    """The groups in a step or a batch, with the number of agents in each."""
    dims = len(tensordict.batch_size)
    return {
        name: child.batch_size[dims]
        for name, child in tensordict.items()
        if name not in ROOT_KEYS and isinstance(child, TensorDictBase) and len(child.batch_size) > dims
    }
