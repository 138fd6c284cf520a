"""The instructions by which the blocks of a cluster meet, and reach each other's shared memory."""

import numpy as np

from gpt2lab.emulator.cluster import in_block, resolved
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, reader
from gpt2lab.emulator.lanes import compact, spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, leaves

decoders = Decoders()


@decoders.register("mapa", "shared::cluster")
def _map_address(instruction: Instruction) -> Action:
    result, address, rank = instruction.operands
    read_address, read_rank = reader(address, instruction.dtype), reader(rank, TYPES["u32"])

    def map_address(batch: Batch) -> None:
        ranks, cluster = read_rank(batch).astype(np.int64), batch.memory.cluster
        # The compiler may work an address out for threads that never use it, so a wrong rank shows only at the access.
        addresses = np.where(ranks < cluster, in_block(read_address(batch), ranks, cluster), 0)
        batch.write(result, compact(addresses.astype(instruction.dtype)))

    return map_address


@decoders.register("getctarank", "shared::cluster")
def _rank_of_address(instruction: Instruction) -> Action:
    read = reader(instruction.operands[1], instruction.dtype)

    def rank(batch: Batch) -> None:
        _, owners = resolved(read(batch), np.arange(batch.shape[0]).reshape(-1, 1, 1), batch.memory.cluster)
        batch.write(instruction.operands[0], compact(owners % batch.memory.cluster).astype(np.uint32))

    return rank


def arrive(batch: Batch, is_relaxed: bool) -> None:
    if (again := batch.mask & (batch.cluster_arrivals > batch.cluster_waits)).any():
        raise FaultError("divergent barrier", "it arrives at the cluster's barrier twice, with no wait between.", again)
    batch.cluster_arrivals = compact(batch.cluster_arrivals + batch.mask)
    if batch.memory.races:
        batch.memory.races.arrive_in_cluster(batch.mask, is_relaxed)


def passing_barrier(batch: Batch, waiting: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Of the waiting threads, those of clusters in which every thread has arrived or ended."""
    arrivals = spread(np.where(alive, batch.cluster_arrivals, np.iinfo(np.int32).max), batch.shape)
    fewest = arrivals.reshape(batch.shape[0] // batch.memory.cluster, -1).min(axis=1).repeat(batch.memory.cluster)
    return compact(waiting & (fewest[:, None, None] > batch.cluster_waits))


def pass_barrier(batch: Batch) -> None:
    batch.cluster_waits = compact(batch.cluster_waits + batch.mask)
    batch.meetings += 1
    if batch.memory.races:
        batch.memory.races.pass_cluster_barrier(batch.mask)


def with_async_stores_split(code: list[Instruction]) -> list[Instruction]:
    """A st.async, or a red.async, becomes an ordinary one, and a report of its bytes to the mbarrier."""
    split = []
    for each in code:
        if each.name not in ("st", "red") or not each.has("mbarrier::complete_tx::bytes"):
            split.append(each)
            continue
        address, values, barrier = each.operands
        kept = [word for word in each.modifiers if word not in ("async", "mbarrier::complete_tx::bytes")]
        report = barrier, len(leaves(values)) * each.dtype.itemsize
        split.append(Instruction(".".join([each.name, *kept]), (address, values), each.guard, each.locations))
        split.append(Instruction("mbarrier.complete_tx.shared::cluster.b64", report, each.guard, each.locations))
    return split
