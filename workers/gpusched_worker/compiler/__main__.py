"""The compiler process: answers the daemon's requests, one at a time."""

import resource
from pathlib import Path

from gpusched.errors import CompileError
from gpusched.processes import die_with, take_orders
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.kernels import Source, check_size
from gpusched_worker.compiler.service import Compiler


def build(compiler: Compiler, source: Source, targets: list[str]) -> messages.Built:
    built = messages.Built({}, {})
    for target in targets:
        try:
            built.binaries[target] = compiler.build(source, target)
        except CompileError as error:
            built.errors[target] = str(error)
    return built


def answer(compiler: Compiler, request: messages.ToCompiler) -> messages.FromCompiler:
    try:
        check_size(request.source)
        if isinstance(request, messages.Build):
            return build(compiler, request.source, request.targets)
        return messages.Inspected(0, compiler.inspect(request.source, request.target))
    except CompileError as error:
        return messages.Refused.of(error)


def main() -> None:
    orders = take_orders()
    die_with(orders["parent"])
    resource.setrlimit(resource.RLIMIT_DATA, (orders["memory_bytes"],) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    socket = sockets.connect(orders["address"], orders["token"].encode())
    decoder = Decoder[messages.ToCompiler](messages.ToCompiler)
    compiler = Compiler(Path(orders["cache_folder"]), orders["cache_bytes"])
    compiler.warm_up()
    socket.send(encode(messages.Ready()))
    while True:
        socket.send(encode(answer(compiler, decoder.decode(socket.recv()))))


main()
