"""The far side of process.Process."""

import ast
import os
import socket
import sys
import traceback
from multiprocessing.connection import Connection

import rdmareg

_channel = Connection(int(sys.argv[1]))


def receive_fd():
    with socket.socket(fileno=os.dup(_channel.fileno())) as channel:
        return socket.recv_fds(channel, 1, 1)[1][0]


def _evaluate(code):
    tree = ast.parse(code)
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<test>", "exec"), globals())
    return last and eval(compile(ast.Expression(last.value), "<test>", "eval"), globals())


def _describe(error):
    reason = error.reason if isinstance(error, rdmareg.Error) else None
    return type(error).__name__, str(error), reason, traceback.format_exc()


def _serve():
    while True:
        try:
            code, variables = _channel.recv()
        except EOFError:
            return
        globals().update(variables)
        try:
            _channel.send((_evaluate(code), None))
        except Exception as error:
            _channel.send((None, _describe(error)))


_serve()
