"""Reads the machine code that NVRTC gives, an ELF file."""

import struct

import numpy as np

_OPCODE_BITS, _NOP = 0xFFF, 0x918  # of a 16-byte machine instruction


def count_instructions(cubin: bytes, entry: str) -> int:
    """The length of a kernel's code, less the NOPs that pad its end."""
    table, header_bytes, count, names = struct.unpack_from("<Q10x3H", cubin, 0x28)
    sections = [struct.unpack_from("<I20x2Q", cubin, table + index * header_bytes) for index in range(count)]
    wanted = f".text.{entry}\0".encode()
    start, size = next(place for name, *place in sections if cubin.startswith(wanted, sections[names][1] + name))
    opcodes = np.frombuffer(cubin[start : start + size], "<u8")[::2] & _OPCODE_BITS
    return int(np.flatnonzero(opcodes != _NOP)[-1]) + 1
