"""Stands in for NVRTC: a program's binary is its source."""

from types import SimpleNamespace

NVRTCError = RuntimeError


def getSupportedArchs():
    return (90,)


def createProgram(source, name, headers, header_names):
    return SimpleNamespace(source=source, binary=None)


def compileProgram(program, options):
    program.binary = program.source.encode()


def getCUBIN(program):
    return program.binary


def destroyProgram(program):
    program.binary = None
