"""What one device sends under a layout, by arithmetic on what the layers say of themselves."""

from lehr.config.mesh import Mesh, MicroBatches
from lehr.config.run import Recompute
from lehr.config.sharding import SHARDING, expert_axes
from lehr.planning.holdings import WEIGHT_BYTES, Holdings
from lehr.spec.experts import ExpertsSpec


def sent(
    holdings: Holdings, mesh: Mesh, recompute: Recompute | None, seq_len: int, cut: MicroBatches
) -> dict[str, int]:
    """Bytes in a step, by cause, from the device of the pipeline that has the most weights."""
    device = max(
        holdings.devices(mesh), key=lambda it: it.blocks.elements + it.ends.elements + it.experts.elements
    )
    _, layers, blocks, ends, _ = device
    width = holdings.spec.hidden_size
    itemsize = holdings.itemsize
    shards = mesh.count(*SHARDING)
    tokens = cut.number * cut.rows * seq_len / mesh.context
    trained = blocks.trained + ends.trained

    def away(devices: int) -> float:
        return 1 - 1 / devices

    # A pipeline gathers its weights once a step, and FSDP alone in each direction of each micro-batch.
    gathers = 2 if mesh.pipeline == 1 else 1
    sharding = gathers * blocks.gathered_bytes(itemsize) + WEIGHT_BYTES * trained
    if mesh.pipeline == 1:
        sharding *= cut.number
    sharding += ends.gathered_bytes(holdings.table_itemsize(mesh))  # the tables stay for the whole step
    specs = [spec for layer in layers for spec in holdings.spec.block(layer).layers.values()]
    traffic = [spec.traffic(width, mesh.tensor, mesh.context) for spec in specs]
    directions = 3 if recompute == "full" else 2
    between_stages = 8 * tokens * width / mesh.tensor * mesh.stages_per_device if mesh.pipeline > 1 else 0
    sent = {
        "replicate": 2 * away(mesh.replicate) * (WEIGHT_BYTES * trained + itemsize * blocks.muon) / shards,
        "shard": away(shards) * sharding,
        "tensor": directions * itemsize * tokens * sum(each.tensor for each in traffic),
        "context": directions * itemsize * tokens * sum(each.context for each in traffic),
        "pipeline": between_stages,
        "muon": (4 + itemsize) * blocks.muon / shards / mesh.replicate * away(shards * mesh.tensor),
    }
    if holdings.spec.mixtures:
        experts, shards, replicas = holdings.experts(mesh, device)
        sharding = gathers * experts.gathered_bytes(itemsize) + WEIGHT_BYTES * experts.trained
        sent["shard"] += away(shards) * sharding * (cut.number if mesh.pipeline == 1 else 1)
        summed = WEIGHT_BYTES * experts.trained + itemsize * experts.muon
        sent["replicate"] += 2 * away(replicas) * summed / shards
        copies = sum(spec.active for spec in specs if isinstance(spec, ExpertsSpec))
        there_and_back = 2 * copies * width * away(mesh.count(*expert_axes(mesh, holdings.spec)))
        sent["expert"] = directions * itemsize * tokens / mesh.tensor * there_and_back
    return {cause: int(size) for cause, size in sent.items()}
