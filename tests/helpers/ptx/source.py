"""Parses one kernel's PTX."""

import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    predicate: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


class Kernel(NamedTuple):
    parameters: list[tuple[str, str]]  # (type, name)
    code: list[Instruction]
    labels: dict[str, int]
    tables: dict[str, bytes]  # The initialized global variables, such as libdevice's digits of 2 / pi.
    local_bytes: int  # The size of each thread's stack frame.


@functools.cache
def parse_kernel(text):
    tables = {
        name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
        for name, size, values in re.findall(r"\.global \.align \d+ \.b8 (\S+)\[(\d+)\] = \{(.*)\}", text)
    }
    text = text[text.index(".entry") :]
    local_bytes = sum(map(int, re.findall(r"__local_depot0\[(\d+)\]", text)))
    text = re.sub(r"\{ // callseq[^}]*__assertfail[^}]*\}", "assertfail;", text)
    parameters = re.findall(r"\.param \.(\w+) (?:\.ptr \.global \.align \d+ )?(\w+)", text)
    body = text[text.index("{") : text.index("$L__func_end0:")]
    body = re.sub(r"^\s*\{ \.reg [^;]*;(.*;) \}$", r"\1", body, flags=re.M)  # A scope on one line.
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma).*|^\s*[{}]\s*$", "", body, flags=re.M)
    code, labels = [], {}
    for statement in body.split(";")[:-1]:
        statement = statement.strip()
        while label := re.match(r"([$\w]+):(?!:)\s*", statement):
            labels[label[1]], statement = len(code), statement[label.end() :]
        predicate, opcode, rest = re.match(r"(?:@(!?%\w+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
        name, *modifiers = opcode.replace("::cta", "").split(".")
        operands = [x.strip("[] \t") for x in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)]
        code.append(Instruction(predicate, name, modifiers, operands))
    return Kernel(parameters, code, labels, tables, local_bytes)


def split_vector(operand):
    """The registers of `{a, b}`, or the one operand."""
    return [x.strip() for x in operand.strip("{}").split(",")]
