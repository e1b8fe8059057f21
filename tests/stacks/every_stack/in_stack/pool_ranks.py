"""Two ranks load a request from the pool, and the first rank's store has lost a key.

Prints, for each rank, whether it would still save that request under its true keys.
"""

import os
import sys

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state

from dsv4_twin.device import power_on
from dsv4_twin.soak.transfers import load_from_pool

config = VllmConfig()
power_on()
rank = 0 if (child := os.fork()) else 1
with set_current_vllm_config(config):
    address = f"tcp://127.0.0.1:{sys.argv[1]}"
    parallel_state.init_distributed_environment(2, rank, address, rank, "gloo")
    parallel_state._TP, parallel_state._PCP = (
        parallel_state.init_model_parallel_group(ranks, rank, "gloo", use_device_communicator=False)
        for ranks in ([[0, 1]], [[0], [1]])
    )
request = load_from_pool("request", [[1], [2]], is_async=False, is_lost=rank == 0)
print(f"rank {rank} saves: {request.block_hashes == [b'hash']}", flush=True)
os._exit(os.waitpid(child, 0)[1] if child else 0)
