"""Control flow: an order of the code in which divergent threads meet again, and which registers are still needed."""

import heapq
from collections.abc import Iterable

from gpt2lab.emulator.ptx.syntax import Instruction, Register

_Graph = dict[int, set[int]]


def basic_blocks(instructions: list[Instruction]) -> list[list[Instruction]]:
    """Cut the code into runs that are entered only at the top and left only at the bottom."""
    targets = {target for instruction in instructions for target in instruction.targets}
    blocks: list[list[Instruction]] = []
    for instruction in instructions:
        if not blocks or instruction in targets or blocks[-1][-1].name in ("bra", "brx", "exit"):
            blocks.append([])
        blocks[-1].append(instruction)
    return blocks


def in_reconverging_order(instructions: list[Instruction]) -> list[Instruction]:
    """Lay the code out so that only loops jump backwards, and whatever follows a loop lies after all of it.

    The scheduler always runs the threads that are furthest behind. In this order that makes the two sides of a
    branch meet at the first instruction they share, as they do on a GPU. The compiler's own order does not.
    """
    blocks = basic_blocks(instructions)
    number = {block[0]: index for index, block in enumerate(blocks)}
    successors = {index: {number[target] for target in block[-1].targets} for index, block in enumerate(blocks)}
    for index, block in enumerate(blocks):
        if _falls_through(block[-1]):
            successors[index].add(index + 1)
    order = _topological_order(_must_precede(successors))
    code = []
    for index, following in zip(order, [*order[1:], None], strict=True):
        code += blocks[index]
        if _falls_through(code[-1]) and following != index + 1:
            code.append(Instruction("bra", locations=code[-1].locations, targets=[blocks[index + 1][0]]))
    return code


def _falls_through(instruction: Instruction) -> bool:
    return instruction.name not in ("bra", "brx", "exit") or instruction.guard is not None


def _must_precede(successors: _Graph) -> _Graph:
    """The reachable graph without its back edges, and with an edge from the end of each loop to each of its exits."""
    forward: _Graph = {0: set()}
    loop_ends: _Graph = {}
    path = {0: iter(sorted(successors[0]))}
    while path:
        block = next(reversed(path))
        following = next(path[block], None)
        if following is None:
            del path[block]
        elif following in path:
            loop_ends.setdefault(following, set()).add(block)
        else:
            forward[block].add(following)
            if following not in forward:
                forward[following] = set()
                path[following] = iter(sorted(successors[following]))
    predecessors: _Graph = {block: set() for block in forward}
    for block in forward:
        for following in successors[block]:
            predecessors[following].add(block)
    for head, ends in loop_ends.items():
        body = _reachable(predecessors | {head: set()}, ends) | {head}
        for way_out in {following for block in body for following in successors[block]} - body:
            for end in ends - _reachable(forward, [way_out]):
                forward[end].add(way_out)
    return forward


def _reachable(graph: _Graph, starts: Iterable[int]) -> set[int]:
    seen, frontier = set(starts), set(starts)
    while frontier:
        frontier = {following for node in frontier for following in graph[node]} - seen
        seen |= frontier
    return seen


def _topological_order(graph: _Graph) -> list[int]:
    waiting_for = dict.fromkeys(graph, 0)
    for followers in graph.values():
        for following in followers:
            waiting_for[following] += 1
    order, ready = [], [0]
    while ready:
        order.append(heapq.heappop(ready))
        for following in graph[order[-1]]:
            waiting_for[following] -= 1
            if waiting_for[following] == 0:
                heapq.heappush(ready, following)
    return order


def successors_of(code: list[Instruction]) -> list[list[int]]:
    """For each instruction, the positions that can run next: its targets first."""
    position = {instruction: index for index, instruction in enumerate(code)}
    return [
        [position[target] for target in instruction.targets] + [index + 1] * _falls_through(instruction)
        for index, instruction in enumerate(code)
    ]


def barriers_before(code: list[Instruction]) -> list[frozenset[int]]:
    """For each instruction, the positions of the block barriers that lead to it without a jump backwards."""
    before = [frozenset[int]()] * len(code)
    for index, successors in enumerate(successors_of(code)):
        is_barrier = code[index].is_block_barrier
        for following in successors:
            if following > index:
                before[following] |= before[index] | {index} if is_barrier else before[index]
    return before


def live_registers(code: list[Instruction]) -> list[int]:
    """For each instruction, a bit for each register whose value on arrival may still be read."""
    successors = successors_of(code)
    read = [_bits(instruction.read) for instruction in code]
    kept = [~0 if instruction.guard else ~_bits(instruction.written) for instruction in code]
    live, previous = [0] * len(code), None
    while live != previous:
        previous = live.copy()
        for index in reversed(range(len(code))):
            after = 0
            for following in successors[index]:
                after |= live[following]
            live[index] = after & kept[index] | read[index]
    return live


def _bits(registers: list[Register]) -> int:
    return sum({1 << register.index for register in registers})
