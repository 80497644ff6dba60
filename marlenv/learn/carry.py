"""What is carried from one batch to the next, env by env."""

import torch
from tensordict import TensorDictBase

from marlenv._errors import ArgumentError
from marlenv.env.table import TensorTable


def env_ids(batch: TensorDictBase, store: TensorTable, device: torch.device) -> torch.Tensor:
    """The env of each row of a batch, for which `store` is given room. Without `"env_id"`, its place."""
    ids = batch.get("env_id", None)
    if ids is None:
        ids = torch.arange(batch.batch_size[:-1].numel(), device=device)
    else:
        steps = ids.reshape(-1, batch.batch_size[-1])
        ids = steps[:, 0]
        if (steps != ids[:, None]).any():
            raise ArgumentError("Each row of the batch must follow one env. Pass it before flattening or shuffling.")
        if len(ids.unique()) < len(ids):  # Such as several vector envs stacked.
            raise ArgumentError("The batch has several rows with the same 'env_id'. Pass one collector's batches.")
    if len(ids) and (needed := int(ids.max()) + 1) > store.shape[0]:
        store.resize(0, needed)
    return ids  # type: ignore[no-any-return]
