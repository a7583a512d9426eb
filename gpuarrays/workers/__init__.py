"""All that touches distributed, whoever started the cluster. `gpuarrays.deploy` starts them.

In a client, `survey` asks the workers what they have, and `target` chooses the device and block
size from that. On a worker, `install` adds spilling (`spill`, `serialize`) and the watch on each
task (`supervise`, `context_loss`). `tasks` wraps our task functions, with or without a cluster.
Without one, `handover` keeps dask's threads from all holding blocks at once.
"""
